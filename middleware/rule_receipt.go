package middleware

import (
	"iter"
	"slices"
)

// A request pays each bucket once, however often it meets that bucket: under two rules of one name, on both the
// router and a group, or after being forwarded. If the prices differ, the request pays the highest.

// payment is what a request has paid one bucket.
type payment struct {
	tokens int
	// final is the part of tokens that no Rule.FinalCost can refund any more.
	final int
}

type receipt struct {
	id uint64 // of the bucket
	payment
}

// paid returns what the request has paid the bucket with an id, or the zero payment if it has paid nothing.
func (o *outcome) paid(id uint64) payment {
	if o != nil {
		for _, r := range o.receipts {
			if r.id == id {
				return r.payment
			}
		}
	}
	return payment{}
}

func (o *outcome) setPaid(id uint64, p payment) {
	if i := slices.IndexFunc(o.receipts, func(r receipt) bool { return r.id == id }); i >= 0 {
		o.receipts[i].payment = p
	} else {
		o.receipts = append(o.receipts, receipt{id, p})
	}
}

// payments yields a quota with what the request has paid each of its buckets. If the buckets have been paid
// different amounts, it yields a separate quota for each bucket.
func (o *outcome) payments(q quota) iter.Seq2[quota, payment] {
	return func(yield func(quota, payment) bool) {
		buckets := q.buckets.Separate
		first := o.paid(q.key.Hash ^ buckets[0].ID)
		paidEqually := true
		for _, b := range buckets[1:] {
			paidEqually = paidEqually && o.paid(q.key.Hash^b.ID) == first
		}
		if paidEqually {
			yield(q, first)
			return
		}
		for _, b := range buckets {
			if !yield(quota{key: q.key, buckets: b}, o.paid(q.key.Hash^b.ID)) {
				return
			}
		}
	}
}

// setPayments notes a payment to each of a quota's buckets.
func (o *outcome) setPayments(q quota, p payment) {
	for _, b := range q.buckets.Separate {
		o.setPaid(q.key.Hash^b.ID, p)
	}
}
