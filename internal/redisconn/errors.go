package redisconn

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Redis's errors are told apart by words anywhere in their text, and not by a prefix. When a command
// fails in a script, each version of Redis puts a different text before the command's own error.
var (
	// unhealthyWords mark the errors of a server that cannot serve this client at present.
	unhealthyWords = []string{
		"LOADING", "NOREPLICAS", "MISCONF", "READONLY", "CLUSTERDOWN", "MASTERDOWN",
		"BUSY ", "UNBLOCKED", "NOAUTH", "WRONGPASS",
	}
	// forbiddenWords mark the errors of a command that an ACL denies, or that the server lacks.
	forbiddenWords = []string{
		"NOPERM", "ACL failure", "executing the script can't",
		"unknown command", "Unknown Redis command", "Unknown command",
	}
	// clusterWords mark the errors of a Cluster behind a client that is not a ClusterClient.
	clusterWords = []string{"CROSSSLOT", "MOVED "}
)

func containsAny(text string, words []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) })
}

// unhealthy reports whether err means that the server or the connection has failed, which trips the
// breaker. It is false for an error that concerns only one command, and for a full pool.
func unhealthy(err error) bool {
	if err == nil || errors.Is(err, redis.Nil) || poolIsFull(err) {
		return false
	}
	answered := errors.As(err, new(redis.Error))
	return !answered || containsAny(err.Error(), unhealthyWords)
}

// poolIsFull reports whether the client had no connection for a command, and so did not send it.
func poolIsFull(err error) bool {
	return errors.Is(err, redis.ErrPoolExhausted) || errors.Is(err, redis.ErrPoolTimeout)
}

// misconfigured reports whether an error will last until somebody changes a setting.
func misconfigured(err error) bool {
	return redis.IsAuthError(err) || containsAny(err.Error(), forbiddenWords) || containsAny(err.Error(), clusterWords)
}

// withAdvice adds the remedy to the errors whose own text does not suggest one.
func withAdvice(err error) error {
	switch {
	case containsAny(err.Error(), clusterWords):
		return fmt.Errorf("%w; the server is in cluster mode, "+
			"so pass a *redis.ClusterClient, and not behind another interface", err)
	case poolIsFull(err):
		return fmt.Errorf("%w; the client's own pool is full, so raise its PoolSize and MaxActiveConns", err)
	}
	return err
}
