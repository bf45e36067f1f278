package invalidate

import (
	"encoding/json"
	"maps"
	"slices"
)

// keySet is a bounded set that stands for every key once it has overflowed.
type keySet struct {
	keys map[string]bool
	all  bool
}

func (s *keySet) add(key string, limit int) {
	if s.all {
		return
	}
	if s.keys == nil {
		s.keys = map[string]bool{}
	}
	s.keys[key] = true
	if len(s.keys) > limit {
		*s = everyKey
	}
}

func (s *keySet) merge(other keySet, limit int) {
	if other.all {
		*s = everyKey
	}
	for key := range other.keys {
		s.add(key, limit)
	}
}

var everyKey = keySet{all: true}

func (s keySet) has(key string) bool { return s.all || s.keys[key] }

// MarshalJSON writes a list of the keys, or null for every key.
func (s keySet) MarshalJSON() ([]byte, error) {
	if s.all {
		return []byte("null"), nil
	}
	return json.Marshal(slices.AppendSeq([]string{}, maps.Keys(s.keys)))
}

func (s *keySet) UnmarshalJSON(data []byte) error {
	var keys []string
	err := json.Unmarshal(data, &keys)
	*s = keySet{all: keys == nil}
	for _, key := range keys {
		s.add(key, len(keys))
	}
	return err
}
