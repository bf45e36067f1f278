package cacheaside_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type member struct {
	ID           int64
	Name         string
	PasswordHash string
	Diagnosis    string
	APIKey       string `gorm:"uniqueIndex"`
	InviterID    *int64
	Inviter      *member
}

// withMembers returns a world, and a function that gives all that has been sent to its Redis.
func withMembers(t *testing.T) (w *world, dump func() string) {
	w = onRedis(t, 1)
	check(t, w.outside.AutoMigrate(&member{}))
	check(t, w.outside.Create(&member{
		Name: "ann", PasswordHash: "hunter2", Diagnosis: "gout", APIKey: "key-hunter3",
		InviterID: testutil.Ptr(int64(1)),
	}).Error)
	sent := &testutil.Log{}
	w.redis.AddHook(transcript{sent})
	return w, func() string {
		w.awaitFills()
		want(t, "the rest of the row has been sent", sent.Count("ann") > 0, true)
		return sent.String()
	}
}

// transcript is a hook that writes down every command of a client's.
type transcript struct{ io.Writer }

func (transcript) DialHook(next redis.DialHook) redis.DialHook { return next }

func (tr transcript) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		fmt.Fprintf(tr, "%s\n", cmd.Args())
		return next(ctx, cmd)
	}
}

func (tr transcript) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			fmt.Fprintf(tr, "%s\n", cmd.Args())
		}
		return next(ctx, cmds)
	}
}

func TestSecretColumnsStayOutOfRedis(t *testing.T) {
	t.Parallel()
	w, dump := withMembers(t)
	policy := cacheaside.Policy{SecretColumns: []string{"password_hash", "members.api_key"}}
	s := w.scoped(defaults, policy)
	byID := must(cacheaside.ByID[member, int64](s.cache, policy))
	query := must(cacheaside.Query(s.cache, "member", func(tx *gorm.DB, columns string) (m member, err error) {
		err = tx.Select(columns).Take(&m).Error
		return m, err
	}, policy))
	for range 3 {
		for _, row := range []member{
			must(byID.Get(t.Context(), 1)),
			must(byID.Get(cacheaside.Bypass(t.Context()), 1)),
			must(query.Get(t.Context(), "name")),
		} {
			want(t, "a lookup", row.Name+row.PasswordHash+row.APIKey, "ann")
		}
		_, err := query.Get(t.Context(), "*")
		wantError(t, err, `"password_hash", which is in Policy.SecretColumns`)

		var all, joined, omitted member
		check(t, s.Take(&all).Error)
		check(t, s.Select("members.id").Joins("Inviter").Take(&joined).Error)
		check(t, s.Omit("password_hash", "api_key").Take(&omitted).Error)
		want(t, "a scope", all.PasswordHash+joined.Inviter.PasswordHash+omitted.Name, "hunter2hunter2ann")
	}
	want(t, "a scope's hits", s.stats().Hits, 6)
	want(t, "a lookup's hits", byID.Stats().Hits, 2)
	want(t, "a secret is in Redis", strings.Contains(dump(), "hunter"), false)
}

func TestSecretUnderAnotherNameStaysOutOfRedis(t *testing.T) {
	t.Parallel()
	for column, policy := range map[string]cacheaside.Policy{
		"password_hash": plain,
		"diagnosis":     {SecretColumns: []string{"diagnosis"}},
	} {
		w, dump := withMembers(t)
		s := w.scoped(defaults, policy)
		for _, output := range []string{"name", "# AS name", "lower(#)", "(SELECT max(#) FROM members)", "*"} {
			for range 2 {
				statement := "SELECT " + strings.ReplaceAll(output, "#", column) + " FROM members"
				check(t, s.Raw(statement).Find(new([]map[string]any)).Error)
			}
		}
		want(t, "hits", s.stats().Hits, 5)
		all := dump()
		want(t, "a secret is in Redis", strings.Contains(all, "hunter") || strings.Contains(all, "gout"), false)
	}
}

func TestSecretsStayInMemoryByDefaultInEveryKindOfRead(t *testing.T) {
	t.Parallel()
	w, dump := withMembers(t)
	check(t, w.outside.Exec("CREATE VIEW logins AS SELECT id, password_hash AS proof FROM members").Error)
	check(t, w.outside.Exec("ALTER TABLE members ADD loud AS (password_hash || '')").Error)
	ctx, onMembers := t.Context(), cacheaside.Policy{DependsOn: []any{&member{}}}
	for range 2 { // each instance loads for itself
		s := w.scoped(defaults, plain)
		byID := must(cacheaside.ByID[member, int64](s.cache, plain))
		viaLookup := func(ctx context.Context, id int64) (string, error) {
			row, err := byID.Get(ctx, id)
			return row.PasswordHash, err
		}
		query := func(name string, policy cacheaside.Policy, load func(tx *gorm.DB, hash *string) error) func() string {
			l := must(cacheaside.Query(s.cache, name, func(tx *gorm.DB, _ int64) (hash string, err error) {
				err = load(tx, &hash)
				return hash, err
			}, policy))
			return func() string { return must(l.Get(ctx, 1)) }
		}
		function := func(name string, load func(context.Context, int64) (string, error)) func() string {
			l := must(cacheaside.Func(s.cache, name, load, plain))
			return func() string { return must(l.Get(ctx, 1)) }
		}
		remote := must(cacheaside.Func(s.cache, "remote", func(context.Context, int) (struct{ Token string }, error) {
			return struct{ Token string }{"hunter2"}, nil
		}, plain))
		reads := map[string]func() string{
			"a scope": func() string { return must(gorm.G[member](s.DB).Take(ctx)).PasswordHash },
			"a preload": func() string {
				withInviter := gorm.G[member](s.DB).Select("id", "inviter_id").Preload("Inviter", nil)
				return must(withInviter.Take(ctx)).Inviter.PasswordHash
			},
			"ByID": func() string { return must(byID.Get(ctx, 1)).PasswordHash },
			"a Query": query("plain", plain, func(tx *gorm.DB, hash *string) error {
				return tx.Model(&member{}).Pluck("password_hash", hash).Error
			}),
			"a view": query("view", onMembers, func(tx *gorm.DB, hash *string) error {
				return tx.Table("logins").Pluck("proof", hash).Error
			}),
			"a read out of sight": query("unseen", onMembers, func(_ *gorm.DB, hash *string) error {
				return must(w.outside.DB()).QueryRow("SELECT password_hash FROM members").Scan(hash)
			}),
			"a Query of a lookup": query("outer", plain, func(tx *gorm.DB, hash *string) (err error) {
				*hash, err = viaLookup(tx.Statement.Context, 1)
				return err
			}),
			"a generated column": query("generated", plain, func(tx *gorm.DB, hash *string) error {
				return tx.Table("members").Pluck("loud", hash).Error
			}),
			"a Func of a lookup": function("nested", viaLookup),
			"the same without its context": function("stray", func(_ context.Context, id int64) (string, error) {
				return viaLookup(ctx, id)
			}),
			"a Func of a view": function("direct", func(context.Context, int64) (hash string, err error) {
				err = s.Table("logins").Pluck("proof", &hash).Error
				return hash, err
			}),
			"a Func": func() string { return must(remote.Get(ctx, 1)).Token },
		}
		loads := func() (sum int64) {
			for _, l := range s.cache.Stats().Lookups {
				sum += l.Loads
			}
			return sum
		}
		for name, read := range reads {
			want(t, name, read(), "hunter2")
			before := loads()
			want(t, name+", again", fmt.Sprint(read(), " ", loads()-before), "hunter2 0")
		}
		check(t, s.Select("name").Take(&member{}).Error)
	}
	want(t, "a secret is in Redis", strings.Contains(dump(), "hunter"), false)
}

func TestSecretThatNoCallerHasWaitedForStaysOutOfRedis(t *testing.T) {
	t.Parallel()
	w, dump := withMembers(t)
	s := w.scoped(defaults, plain)
	byID := must(cacheaside.ByID[member, int64](s.cache, plain))
	held, release := w.holdNextQuery()
	impatient, giveUp := context.WithCancel(t.Context())
	first := later(func() error { return failure(byID.Get(impatient, 1)) })
	<-held
	giveUp()
	want(t, "the first caller", <-first, context.Canceled)
	release()
	w.awaitFills()

	stray := must(cacheaside.Func(s.cache, "stray", func(_ context.Context, id int64) (string, error) {
		row, err := byID.Get(t.Context(), id)
		return row.PasswordHash, err
	}, plain))
	want(t, "the value, from a hit", fmt.Sprint(must(stray.Get(t.Context(), 1)), byID.Stats().Hits), "hunter21")
	check(t, s.Select("name").Take(&member{}).Error)
	want(t, "a secret is in Redis", strings.Contains(dump(), "hunter"), false)
}

func TestSecretInMemoryIsInvalidatedAndCostsNoRoundTrip(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1, func(t *testing.T, w *world, link *testutil.Link) {
		check(t, w.outside.AutoMigrate(&member{}))
		reader := w.scoped(defaults, plain)
		worker, _ := w.open(defaults)
		check(t, worker.Create([]member{{PasswordHash: "old", APIKey: "a"}, {APIKey: "b"}}).Error)
		hash := func(id int64) string {
			return must(gorm.G[member](reader.DB).Where("id = ?", id).Take(t.Context())).PasswordHash
		}
		want(t, "at first", hash(1), "old")
		check(t, worker.Model(&member{ID: 1}).Update("password_hash", "new").Error)
		want(t, "after another instance's write", hash(1), "new")
		time.Sleep(1234 * time.Millisecond) // so that no heartbeat comes between
		hash(1)
		want(t, "a miss under the lease", tripsWaitedFor(link, func() { hash(2) }), 0)
		want(t, "it says so", reader.cache.Stats().Queries[0].MemoryOnly, true)
	})
}

func TestKeyInASecretColumnReachesRedisOnlyAsAHash(t *testing.T) {
	t.Parallel()
	w, dump := withMembers(t)
	s := w.scoped(defaults, plain)
	worker, _ := w.open(defaults)
	policy := cacheaside.Policy{HotKeys: 1, Bloom: filtered.Bloom}
	byKey := must(cacheaside.ByColumn[member, string](s.cache, "api_key", policy))
	policy.Bloom.Column, policy.DependsOn = "api_key", []any{&member{}}
	nameByKey := must(cacheaside.Query(s.cache, "name", func(tx *gorm.DB, key string) (string, error) {
		row, err := gorm.G[member](tx).Select("name").Where("api_key = ?", key).Take(t.Context())
		return row.Name, err
	}, policy))
	cachetest.Ready(t, s.cache)
	check(t, worker.Create(&member{Name: "bob", APIKey: "key-hunter4"}).Error)
	for range 300 {
		names := must(byKey.Get(t.Context(), "key-hunter4")).Name + must(nameByKey.Get(t.Context(), "key-hunter3"))
		want(t, "names", names, "bobann")
	}
	_, err := byKey.Get(t.Context(), "key-hunter5")
	want(t, "the filter works", errors.Is(err, gorm.ErrRecordNotFound) && byKey.Stats().Filtered == 1, true)
	check(t, s.Select("name").Take(&member{}).Error)
	want(t, "a key is in Redis or in Stats", strings.Contains(fmt.Sprint(dump(), s.cache.Stats()), "hunter"), false)
}

func TestSecretKeysStayOutOfRedis(t *testing.T) {
	t.Parallel()
	w, dump := withMembers(t)
	_, cache := w.open(defaults)
	worker, _ := w.open(defaults)
	policy := cacheaside.Policy{SecretKeys: true, SecretColumns: []string{"password_hash", "api_key"}, HotKeys: 1}
	byKey := must(cacheaside.ByColumn[member, string](cache, "api_key", policy))
	byID := must(cacheaside.ByID[member, int64](cache, cacheaside.Policy{SecretColumns: policy.SecretColumns}))
	cachetest.Ready(t, cache)
	nameOf := func(key string) string {
		row, err := byKey.Get(t.Context(), key)
		return fmt.Sprint(row.Name, row.APIKey, " ", err)
	}
	for range 300 {
		want(t, "at first", nameOf("key-hunter3")+nameOf("key-hunter4"), "ann <nil> record not found")
	}
	want(t, "hits", byKey.Stats().Hits > 290, true)
	check(t, worker.Model(&member{ID: 1}).Update("api_key", "key-hunter4").Error)
	want(t, "after the key has been replaced", nameOf("key-hunter3")+nameOf("key-hunter4"),
		" record not foundann <nil>")

	must(byID.Get(t.Context(), 1))
	check(t, w.outside.Exec("UPDATE members SET name = 'anna'").Error)
	check(t, byKey.Invalidate(t.Context(), "key-hunter4"))
	want(t, "after Invalidate", nameOf("key-hunter4")+must(byID.Get(t.Context(), 1)).Name, "anna <nil>anna")
	want(t, "a secret is in Redis or in Stats", strings.Contains(fmt.Sprint(dump(), cache.Stats()), "hunter"), false)
}

func TestInvalidateByASecretColumnReachesTheRowThatLacksIt(t *testing.T) {
	t.Parallel()
	w, _ := withMembers(t)
	_, cache := w.open(defaults)
	byID := must(cacheaside.ByID[member, int64](cache, cacheaside.Policy{SecretColumns: []string{"api_key"}}))
	byKey := must(cacheaside.ByColumn[member, string](cache, "api_key", plain))
	must(byID.Get(t.Context(), 1))
	check(t, w.outside.Exec("DELETE FROM members").Error)
	check(t, byKey.Invalidate(t.Context(), "key-hunter3"))
	_, err := byID.Get(t.Context(), 1)
	want(t, "error", err, gorm.ErrRecordNotFound)
}
