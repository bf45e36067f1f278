package blacklist

import (
	"container/heap"
	"time"
)

// endings is a min-heap of the times at which records expire, so that the expired records are found
// without a scan of all. The ending of a record that has been replaced stays in the heap, so
// whoever pops an ending must check that the subject's present record has expired.
type endings []ending

type ending struct {
	until   int64
	subject Subject
}

func (e endings) Len() int           { return len(e) }
func (e endings) Less(i, j int) bool { return e[i].until < e[j].until }
func (e endings) Swap(i, j int)      { e[i], e[j] = e[j], e[i] }
func (e *endings) Push(last any)     { *e = append(*e, last.(ending)) }

func (e *endings) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

// add pushes the ending of a subject's record, if it has one. Once there are more than twice as
// many endings as records, it rebuilds the heap without those of replaced records.
func (e *endings) add(s Subject, records map[Subject]record) {
	if until := records[s].until; until != 0 {
		heap.Push(e, ending{until, s})
	}
	if len(*e) > 2*len(records) {
		*e = nil
		for s, r := range records {
			if r.until != 0 {
				*e = append(*e, ending{r.until, s})
			}
		}
		heap.Init(e)
	}
}

func (e endings) anyDue() bool { return len(e) > 0 && e[0].until <= time.Now().UnixMilli() }

// takeDue pops the earliest ending if its time has come, and returns its subject.
func (e *endings) takeDue() (Subject, bool) {
	if !e.anyDue() {
		return Subject{}, false
	}
	return heap.Pop(e).(ending).subject, true
}
