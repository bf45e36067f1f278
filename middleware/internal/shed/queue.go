package shed

import (
	"slices"
	"sort"
)

// queue holds the waiting requests by rising priority, and within a priority by arrival.
type queue []*Request

func (q *queue) push(r *Request) {
	at := sort.Search(len(*q), func(i int) bool { return (*q)[i].priority > r.priority })
	*q = slices.Insert(*q, at, r)
}

// popNext removes and returns the newest or the oldest request of the highest priority.
func (q *queue) popNext(newest bool) *Request {
	at := len(*q) - 1
	if highest := (*q)[at].priority; !newest {
		at = sort.Search(at, func(i int) bool { return (*q)[i].priority == highest })
	}
	r := (*q)[at]
	*q = slices.Delete(*q, at, at+1)
	return r
}

// popLeastWanted removes and returns the oldest request of the lowest priority.
func (q *queue) popLeastWanted() *Request {
	r := (*q)[0]
	(*q)[0] = nil
	*q = (*q)[1:]
	return r
}

func (q *queue) remove(matches func(*Request) bool) (removed []*Request) {
	*q = slices.DeleteFunc(*q, func(r *Request) bool {
		if matches(r) {
			removed = append(removed, r)
			return true
		}
		return false
	})
	return removed
}
