package redisconn

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Redis's errors are told apart by their words. A command that fails in a script keeps
// its words, but each version of Redis puts others before them.
var (
	sickWords = []string{"LOADING", "NOREPLICAS", "MISCONF", "READONLY", "CLUSTERDOWN", "MASTERDOWN", "BUSY ", "UNBLOCKED", "NOAUTH", "WRONGPASS"}
	// forbiddenWords tell of a command that an ACL denies, or that the server lacks.
	forbiddenWords = []string{"NOPERM", "ACL failure", "executing the script can't", "unknown command", "Unknown Redis command", "Unknown command"}
	// clusterWords tell of a Cluster behind a client that is not a ClusterClient.
	clusterWords = []string{"CROSSSLOT", "MOVED "}
)

func says(text string, words []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) })
}

// unhealthy tells a sick server or connection from an answer about one command.
func unhealthy(err error) bool {
	if err == nil || errors.Is(err, redis.Nil) || poolIsFull(err) {
		return false
	}
	answered := errors.As(err, new(redis.Error))
	return !answered || says(err.Error(), sickWords)
}

// poolIsFull reports whether the client had no connection for a command, and so did not send it.
func poolIsFull(err error) bool {
	return errors.Is(err, redis.ErrPoolExhausted) || errors.Is(err, redis.ErrPoolTimeout)
}

// misconfigured reports whether an error will last until somebody changes a setting.
func misconfigured(err error) bool {
	return redis.IsAuthError(err) || says(err.Error(), forbiddenWords) || says(err.Error(), clusterWords)
}

// withAdvice adds the fix to an error that does not suggest it.
func withAdvice(err error) error {
	switch {
	case says(err.Error(), clusterWords):
		return fmt.Errorf("%w; the server is in cluster mode, so pass a *redis.ClusterClient, and not behind another interface", err)
	case poolIsFull(err):
		return fmt.Errorf("%w; the client's own pool is full, so raise its PoolSize and MaxActiveConns", err)
	}
	return err
}
