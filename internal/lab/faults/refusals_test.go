package faults

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
)

// documentedACL returns the rules of the ACL line in the manual.
func documentedACL(t *testing.T) []string {
	manual := cachetest.Must(os.ReadFile(filepath.Join(testutil.ModuleDir(t), "docs", "operations.md")))
	return strings.Fields(string(regexp.MustCompile(`ACL SETUSER app on >secret (.*)`).FindSubmatch(manual)[1]))
}

// user sets up a user with the documented rules and some more, and returns its clients.
func (s single) user(name string, more ...string) func() redis.UniversalClient {
	args := []any{"acl", "setuser", name, "reset", "on", ">secret"}
	for _, rule := range append(documentedACL(s.t), more...) {
		args = append(args, rule)
	}
	s.do(args...)
	return func() redis.UniversalClient {
		return redis.NewClient(&redis.Options{Addr: s.Addr, Username: name, Password: "secret"})
	}
}

func TestDocumentedACLIsEnough(t *testing.T) {
	t.Parallel()
	s := single{testutil.Redis(t), t}
	f := survive(t, s.user("app"), conditions{}, func(f *fleet) {
		bans := f.apps[0].guard.Bans()
		cachetest.Must(bans.Import(t.Context(), "list", strings.NewReader("192.0.2.0/24")))
		f.ban("192.0.2.1")
		cachetest.Check(t, bans.Unban(t.Context(), cachetest.Must(blacklist.ParseSubject("192.0.2.1"))))
		logins("198.51.100.250", f.apps...)
		s.repeat("flushall") // so that the apps send every command that a recovery needs
	})
	f.expectNoLogOf(logRefused)
	for _, denied := range cachetest.Must(testutil.Client(t, s.Addr).Do(t.Context(), "acl", "log").Slice()) {
		command, _ := denied.(map[any]any)["object"].(string)
		if !strings.HasPrefix(command, "client") { // go-redis can do without CLIENT
			t.Errorf("denied: %v", denied)
		}
	}
}

func TestEachCommandThatAnACLLacksIsNamedAtStartUp(t *testing.T) {
	t.Parallel()
	s, connect := single{testutil.Redis(t), t}, newDatabase(t, false)
	optional := []string{"info", "select", "cluster|slots", "command", "asking"}
	for _, rule := range documentedACL(t) {
		command, allows := strings.CutPrefix(rule, "+")
		if !allows || slices.Contains(optional, command) {
			continue
		}
		client := s.user("app", "-"+command)()
		guard, guardErr := middleware.New(client, middleware.Options{Logger: testutil.Quiet})
		db := testutil.Connect(t, connect(), gorm.Config{})
		cache, cacheErr := cacheaside.Open(db, client, cacheaside.Options{Logger: testutil.Quiet})
		namesCommand := regexp.MustCompile(`(?i)\b` + command + `\b`)
		if err := errors.Join(guardErr, cacheErr); err == nil || !namesCommand.MatchString(err.Error()) {
			t.Errorf("without %s: %v", command, err)
		}
		if guardErr == nil {
			guard.Close()
		}
		if cacheErr == nil {
			cache.Close()
		}
		client.Close()
	}
}

func TestRefusalsShow(t *testing.T) {
	for name, c := range map[string]struct {
		begin, end []any
		words      string
	}{
		"memory is full": {
			[]any{"config", "set", "maxmemory", "1"},
			[]any{"config", "set", "maxmemory", "0"},
			"OOM command not allowed",
		},
		"TIME is forbidden": {
			[]any{"acl", "setuser", "app", "-time"},
			[]any{"acl", "setuser", "app", "+time"},
			"ACL|NOPERM|user executing the script",
		},
		"scripts are forbidden": {
			[]any{"acl", "setuser", "app", "-@scripting"},
			[]any{"acl", "setuser", "app", "+@scripting"},
			"NOPERM",
		},
		"it has become a replica": {
			[]any{"replicaof", "127.0.0.1", testutil.FreePort(t)},
			[]any{"replicaof", "no", "one"},
			"READONLY|UNBLOCKED",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := single{testutil.Redis(t), t}
			f := newFleet(t, s.user("app"), true)
			f.awaitRecovery()
			s.do(c.begin...)
			logins("198.51.100.1", f.apps...)
			line := regexp.MustCompile(`component=ratelimit .*(` + c.words + `)`)
			for _, a := range f.apps {
				if stats := a.guard.Stats().Limiter; !stats.Degraded || stats.ServerErrors == 0 {
					t.Errorf("%+v", stats)
				}
				testutil.Eventually(t, "the server's words are logged", func() bool {
					return line.MatchString(a.log.String())
				})
			}
			time.Sleep(phase)
			logins("198.51.100.2", f.apps...)
			if n := f.logged("component=ratelimit"); n != instances {
				t.Errorf("%d lines, want one from each limiter", n)
			}
			s.do(c.end...)
			f.awaitRecovery()
			if admitted := logins("198.51.100.3", f.apps...); admitted != loginLimit {
				t.Errorf("%d admitted afterwards", admitted)
			}
		})
	}
}

func TestOnlySomeInstancesMayRunINFO(t *testing.T) {
	for _, rules := range [][2]string{{"+info", "-info"}, {"-info", "+info"}} {
		t.Run("the first has "+rules[0], func(t *testing.T) {
			t.Parallel()
			s := single{testutil.Redis(t), t}
			client := firstAndRest(s.user("first", rules[0]), s.user("rest", rules[1]))
			survive(t, client, conditions{}, func(*fleet) { time.Sleep(2 * phase) }).expectNoLogOf(logEmptied)
		})
	}
}
