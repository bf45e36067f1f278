package blacklist

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
)

// ErrNotStored says that a change holds on this instance but has not reached
// Redis. It is sent when Redis is back, if the instance is still running.
var ErrNotStored = errors.New("blacklist: in force on this instance only, until Redis is back")

// Permanent is the duration of a ban that does not end.
const Permanent time.Duration = math.MaxInt64

// maxReason is the longest reason of a ban, in bytes.
const maxReason = 1024

// Ban is one ban in force.
type Ban struct {
	Subject   Subject   `json:"subject"`
	Reason    string    `json:"reason"`
	Until     time.Time `json:"until,omitzero"` // zero if permanent
	Automatic bool      `json:"automatic"`
	Source    string    `json:"source,omitempty"` // the imported list that holds it, if any

	// Replaced is the earlier ban of the same subject, if this ban took its place. It is set only
	// in the Ban that Blacklist.Ban returns and passes to Options.OnBan.
	Replaced *Ban `json:"replaced,omitempty"`
}

// Ban bans s for a duration, or without end if the duration is Permanent. It replaces any ban of
// the same subject, even a longer one. The reason may have up to 1,024 bytes.
//
// If the error is ErrNotStored, the returned ban is in force on this instance only.
func (b *Blacklist) Ban(ctx context.Context, s Subject, duration time.Duration, reason string) (Ban, error) {
	if duration <= 0 {
		return Ban{}, fmt.Errorf("blacklist: duration %v must be positive, or Permanent", duration)
	}
	if len(reason) > maxReason {
		return Ban{}, fmt.Errorf("blacklist: the reason has %d bytes, more than %d", len(reason), maxReason)
	}
	r := record{kind: manual, text: reason}
	if duration != Permanent {
		r.until = time.Now().Add(duration).UnixMilli()
	}
	old, err := b.put(ctx, s, r)
	if err != nil && !errors.Is(err, ErrNotStored) {
		return Ban{}, err
	}
	ban := r.ban(s)
	if old.bans() {
		replaced := old.ban(s)
		ban.Replaced = &replaced
	}
	b.announce(ban)
	return ban, err
}

// Unban lifts the ban of exactly this subject and forgets its strikes. It also takes the subject
// off imported lists, until they are imported again. A wider ban that covers the subject stays.
//
// If the error is ErrNotStored, the ban is lifted on this instance only.
//
// That a ban was lifted is remembered for 7 days. An instance that is cut off for longer, or an older snapshot of
// Redis, can bring the ban back.
func (b *Blacklist) Unban(ctx context.Context, s Subject) error {
	_, wasBanned := b.mirror.check(s)
	r := record{kind: tombstone, until: time.Now().Add(tombstoneTTL).UnixMilli()}
	for _, l := range b.mirror.allLists() {
		if l.set.Has(s.network) {
			// The tombstone must mask the list's entry for as long as that import stands,
			// so it never expires, and is newer than the import.
			r.until = 0
			r.version = max(r.version, l.record.importedAt()+1)
		}
	}
	_, err := b.put(ctx, s, r)
	if err != nil && !errors.Is(err, ErrNotStored) {
		return err
	}
	b.log.Info("ginshield: ban lifted", "subject", s.String(), "was_banned", wasBanned)
	return err
}

// put gives an operator's ban or unban a version, and stores it in the mirror and then in Redis. It
// returns the record that the subject had in the mirror before.
func (b *Blacklist) put(ctx context.Context, s Subject, r record) (replaced record, err error) {
	if s == (Subject{}) {
		return replaced, errors.New("blacklist: the subject is empty")
	}
	if err := ctx.Err(); err != nil {
		return replaced, err
	}
	b.notifyUnban(s, r.stampedAfter(record{}))
	r, _ = b.mirror.update(s, func(old record) (record, bool) {
		replaced = old
		return r.stampedAfter(old), true
	})
	b.mirror.mergeExemption(s, r)
	b.strikes.restart(s, r)
	if b.syncer == nil {
		return replaced, nil
	}
	if r.exempts() {
		if _, err := b.syncer.save(exemptField+s.field(), r); err != nil {
			return replaced, err
		}
	}
	r, err = b.syncer.save(s.field(), r)
	b.mirror.merge(s, r)
	return replaced, err
}

// notifyUnban calls Options.OnUnban if r is a tombstone that is less than a minute old. An older
// one is a past unban that is only being loaded from Redis.
func (b *Blacklist) notifyUnban(s Subject, r record) {
	if b.onUnban != nil && r.kind == tombstone && time.Since(time.UnixMilli(r.version)) < time.Minute {
		b.onUnban(s)
	}
}

// untilText returns the ban's end as it is written in the log.
func (ban Ban) untilText() string {
	if ban.Until.IsZero() {
		return "permanent"
	}
	return ban.Until.Format(time.RFC3339)
}

// announce counts and logs a ban that this instance has made, and calls Options.OnBan.
func (b *Blacklist) announce(ban Ban) {
	if ban.Automatic {
		total := b.counts.automatic.Add(1)
		b.logAutomaticBan(ban, total)
	} else {
		b.counts.manual.Add(1)
		b.logManualBan(ban)
	}
	if b.onBan != nil {
		b.onBan(ban)
	}
}

func (b *Blacklist) logManualBan(ban Ban) {
	log := b.log
	if old := ban.Replaced; old != nil {
		log = log.With("replaced_until", old.untilText(), "replaced_reason", old.Reason)
	}
	log.Info("ginshield: banned", "subject", ban.Subject.String(), "until", ban.untilText(), "reason", ban.Reason)
}

// logAutomaticBan writes at most one line a second, so that a botnet cannot flood the log.
func (b *Blacklist) logAutomaticBan(ban Ban, total int64) {
	now := time.Now().Unix()
	lastLogged := b.loggedAt.Swap(now)
	if lastLogged == now {
		return
	}
	b.log.Info("ginshield: banned automatically",
		"subject", ban.Subject.String(), "until", ban.untilText(), "reason", ban.Reason, "so_far", total)
}
