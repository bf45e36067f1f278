// Package weighted hides otter's cache, which is bounded by the weight of its entries, behind an interface.
//
// Go compiles a generic type again in every package that can reach it through a field. With
// otter's own type in ours, each package of a program that imports the cache would compile all of it.
package weighted

// Cache is the part of otter.Cache that is used.
type Cache[K comparable, V any] interface {
	GetIfPresent(key K) (V, bool)
	Set(key K, value V) (V, bool)
	Invalidate(key K) (V, bool)
}
