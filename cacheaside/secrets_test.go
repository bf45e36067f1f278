package cacheaside_test

import (
	"fmt"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type member struct {
	ID           int64
	Name         string
	PasswordHash string
	APIKey       string `gorm:"uniqueIndex"`
	InviterID    *int64
	Inviter      *member
}

// withMembers returns a world, and a function that gives all that its Redis holds.
func withMembers(t *testing.T) (w *world, dump func() string) {
	w = onRedis(t, 1)
	check(t, w.outside.AutoMigrate(&member{}))
	check(t, w.outside.Create(&member{Name: "ann", PasswordHash: "hunter2", APIKey: "key-hunter3", InviterID: testutil.Ptr(int64(1))}).Error)
	return w, func() (all string) {
		for _, key := range testutil.Keys(t, w.redis, "*") {
			ctx := t.Context()
			all += fmt.Sprintln(key, w.redis.Get(ctx, key).Val(), w.redis.HGetAll(ctx, key).Val(), w.redis.XRange(ctx, key, "-", "+").Val())
		}
		want(t, "the dump has the rest of the row", strings.Contains(all, "ann"), true)
		return all
	}
}

func TestSecretColumnsStayOutOfRedis(t *testing.T) {
	w, dump := withMembers(t)
	policy := cacheaside.Policy{SecretColumns: []string{"password_hash", "members.api_key"}}
	s := w.scoped(defaults, policy)
	byID := must(cacheaside.ByID[member, int64](s.cache, policy))
	query := must(cacheaside.Query(s.cache, "member", func(tx *gorm.DB, columns string) (m member, err error) {
		err = tx.Select(columns).Take(&m).Error
		return m, err
	}, policy))
	for range 3 {
		for _, row := range []member{must(byID.Get(t.Context(), 1)), must(byID.Get(cacheaside.Bypass(t.Context()), 1)), must(query.Get(t.Context(), "name"))} {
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
	want(t, "uncached", s.stats().Uncached["secret column"], 6)
	want(t, "hits", s.stats().Hits > 0 && byID.Stats().Hits > 0, true)
	want(t, "a secret is in Redis", strings.Contains(dump(), "hunter"), false)
}

func TestSecretUnderAnotherNameStaysOutOfRedis(t *testing.T) {
	w, dump := withMembers(t)
	s := w.scoped(defaults, cacheaside.Policy{SecretColumns: []string{"password_hash"}})
	for _, output := range []string{"name", "password_hash AS name", "lower(password_hash)", "(SELECT max(password_hash) FROM members)"} {
		for range 2 {
			check(t, s.Raw("SELECT "+output+" FROM members").Find(new([]string)).Error)
		}
	}
	want(t, "a secret is in Redis", strings.Contains(dump(), "hunter"), false)
}

func TestSecretKeysStayOutOfRedis(t *testing.T) {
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
	want(t, "after the key has been replaced", nameOf("key-hunter3")+nameOf("key-hunter4"), " record not foundann <nil>")

	must(byID.Get(t.Context(), 1))
	check(t, w.outside.Exec("UPDATE members SET name = 'anna'").Error)
	check(t, byKey.Invalidate(t.Context(), "key-hunter4"))
	want(t, "after Invalidate", nameOf("key-hunter4")+must(byID.Get(t.Context(), 1)).Name, "anna <nil>anna")
	want(t, "a secret is in Redis or in Stats", strings.Contains(fmt.Sprint(dump(), cache.Stats()), "hunter"), false)
}

func TestInvalidateByASecretColumnReachesTheRowThatLacksIt(t *testing.T) {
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
