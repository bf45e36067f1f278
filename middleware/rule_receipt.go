package middleware

import (
	"iter"
	"slices"
)

// A request pays each bucket once, however often it meets it: under two rules of one name, on both
// the router and a group, or after it was forwarded. If the prices differ, it pays the highest.

// payment is what a request has paid one bucket.
type payment struct {
	tokens int
	// final is the part of them that no Rule.FinalCost can refund any more.
	final int
}

type receipt struct {
	id uint64 // of the bucket
	payment
}

// paid returns the zero payment if there has been none.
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

// payments yields a quota and what each of its buckets has been paid. If that differs among them, it yields each alone.
func (o *outcome) payments(q quota) iter.Seq2[quota, payment] {
	return func(yield func(quota, payment) bool) {
		buckets := q.buckets.Separate
		first := o.paid(q.key.Hash ^ buckets[0].ID)
		isEven := true
		for _, b := range buckets[1:] {
			isEven = isEven && o.paid(q.key.Hash^b.ID) == first
		}
		if isEven {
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
