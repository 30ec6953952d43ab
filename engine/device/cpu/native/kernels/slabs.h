// Builds a segment's slabs from pages that hold one vector for each position, in order.
#pragma once

#include "scratch.h"
#include "segment.h"

namespace baton::BATON_TIER {

// One row's vectors, as `store_hidden` writes them.
struct Vectors {
    const Table<Bf16>& pages;
    const Batch& batch;
    int64_t row, width;

    const Bf16* at(int64_t position) const {
        return pages[batch.page_of(row, position)].data + position % batch.page_size * width;
    }
};

// Four positions' keys, to [pair of dims][position].
inline void transpose_keys(Pair* keys, const Bf16* const* from, int64_t dim) {
    using Quad = Pair __attribute__((vector_size(16)));
    int64_t d = 0;
    for (; d + 8 <= dim; d += 8, keys += 4 * kSlab) {
        const Quad a = load<Quad>(from[0] + d), b = load<Quad>(from[1] + d);
        const Quad c = load<Quad>(from[2] + d), e = load<Quad>(from[3] + d);
        UNROLL for (int i = 0; i < 4; ++i) store(keys + i * kSlab, Quad{a[i], b[i], c[i], e[i]});
    }
    for (; d < dim; d += 2, keys += kSlab)
        for (int i = 0; i < 4; ++i) keys[i] = load<Pair>(from[i] + d);
}

inline void pair_values(Pair* pairs, const Bf16* low, const Bf16* high, int64_t dim) {
    const auto wide = [](const Bf16* from) { return __builtin_convertvector(load<Halves>(from), Words); };
    int64_t d = 0;
    for (; d + kLanes <= dim; d += kLanes) store(pairs + d, wide(low + d) | wide(high + d) << 16);
    for (; d < dim; ++d) pairs[d] = low[d] | Pair(high[d]) << 16;
}

// Slot i of `range` gets the vector `vector_of(i)` as its key, and its first `value_dim` numbers as its value.
// The result is valid until this thread next calls it.
template <class VectorOf>
Segment build_segment(Range range, int64_t dim, int64_t value_dim, const VectorOf& vector_of) {
    Segment segment{dim, round_up(dim, 16), round_up(value_dim, 16), {}};
    const int64_t first = range.begin / kSlab, last = (range.end - 1) / kSlab, size = kSlab * segment.padded_dim;
    const Bf16* vectors[kSegment];
    for (int64_t slot = first * kSlab; slot < (last + 1) * kSlab; ++slot)
        vectors[slot] = vector_of(std::clamp(slot, range.begin, range.end - 1));
    static thread_local Scratch<Pair> scratch;
    Pair* built = scratch.take((last + 1) * size);
    for (int64_t slot = first * kSlab; slot < (last + 1) * kSlab; slot += 4) {
        for (int64_t later = slot + 4; later < std::min(slot + 8, range.end); ++later)
            for (int64_t d = 0; d < dim; d += 32) prefetch(vectors[later] + d);
        Pair* slab = built + slot / kSlab * size;
        transpose_keys(slab + slot % kSlab, vectors + slot, dim);
        for (int64_t at = slot; at < slot + 4; at += 2)
            pair_values(slab + (kSlab + at % kSlab) / 2 * segment.padded_dim, vectors[at], vectors[at + 1], value_dim);
    }
    for (int64_t slab = 0; slab < kSegmentSlabs + 2; ++slab)
        segment.slabs[slab] = built + std::clamp(slab, first, last) * size;
    return segment;
}

}  // namespace baton::BATON_TIER
