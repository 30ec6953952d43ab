// Attention of a block of queries over one segment: a fixed run of absolute positions, started afresh.
// Queries share loads but never sums, and a query's sums cover exactly the positions that it sees.
#pragma once

#include "activation.h"
#include "pages.h"
#include "product.h"

namespace baton::BATON_TIER {

constexpr int kSegment = 256;  // positions; part of what a reply depends on
constexpr int kSegmentSlabs = kSegment / kSlab;

struct Range {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
    bool empty() const { return begin >= end; }
};

struct Segment {
    int64_t dim, padded_dim, value_dim;  // values fill the first `value_dim` of `padded_dim` columns
    // Slabs outside those in use repeat the nearest one. Two spare entries let loops look ahead.
    const Pair* slabs[kSegmentSlabs + 2];

    const Pair* keys(int64_t position) const { return slabs[position / kSlab] + position % kSlab; }
    const Pair* values(int64_t pair) const {
        return slabs[pair / (kSlab / 2)] + (kSlab / 2 + pair % (kSlab / 2)) * padded_dim;
    }
};

// Positions that a query does not see get a score too, from whatever their slots hold.
template <int Rows>
void score(float (*scores)[kSegment], const Operand* queries, const Segment& segment, Range range) {
    constexpr int kStep = 2 * kLanes;
    const int64_t value_offset = kSlab / 2 * segment.padded_dim, dim = segment.dim;
    for (int64_t position = range.begin / kStep * kStep; position < range.end; position += kStep) {
        const Pair* keys[] = {segment.keys(position), segment.keys(position + kLanes)};
        const Pair* later[] = {segment.keys(position + 2 * kSlab), segment.keys(position + 2 * kSlab + kLanes)};
        Floats sums[Rows][2] = {};
        for (int64_t start = 0; start < dim; start += kChunk) {
            const Operand* operands = queries + start / kChunk * kChunkOperands;
            const int64_t end = std::min(dim, start + kChunk) * (kSlab / 2);
            for (int64_t at = start * (kSlab / 2); at < end; at += kSlab, operands += 2) {
                const Words pairs[] = {load<Words>(keys[0] + at), load<Words>(keys[1] + at)};
                UNROLL for (int v = 0; v < (kLanes == kSlab ? 2 : 1); ++v) {  // pages are scattered and often cold
                    prefetch(keys[v] + at + value_offset);
                    prefetch_near(later[v] + at);
                }
                add_products(sums, pairs, operands, kChunk);
            }
        }
        UNROLL for (int row = 0; row < Rows; ++row)
            UNROLL for (int v = 0; v < 2; ++v) store(&scores[row][position + v * kLanes], sums[row][v]);
    }
}

inline void cap_scores(float* scores, Range seen, float cap) {
    for (int64_t i = seen.begin / kLanes * kLanes; i < seen.end; i += kLanes)
        store(scores + i, capped(load(scores + i), cap));
}

// Drops the scores that lie beside `seen` in its first and last kWidest, and returns the highest of the rest.
inline float mask_and_find_peak(float* scores, Range seen) {
    const int64_t first = seen.begin / kWidest * kWidest, end = round_up(seen.end, kWidest);
    const auto mask = [&](int64_t edge) {
        UNROLL for (int64_t i = edge; i < edge + kWidest; i += kLanes) {
            const Integers position = lane_numbers() + int32_t(i);
            const Floats after_begin = position >= int32_t(seen.begin) ? load(scores + i) : splat(-kInfinity);
            store(scores + i, position < int32_t(seen.end) ? after_begin : splat(-kInfinity));
        }
    };
    if (first != seen.begin) mask(first);
    if (end != seen.end) mask(end - kWidest);
    Floats peaks = splat(-kInfinity);
    for (int64_t i = first; i < end; i += kWidest) {
        Floats some = load(scores + i);
        UNROLL for (int at = kLanes; at < kWidest; at += kLanes) some = max(some, load(scores + i + at));
        peaks = max(peaks, some);
    }
    return max_of_lanes(peaks);
}

// Turns masked scores into weights relative to their peak, and returns their total as they were rounded.
inline float weigh(Operand* weights, const float* scores, Range seen, float peak, float scale) {
    constexpr float kLeast = -38;  // its exponential is just above kLeastFactor
    return sum_over(seen.begin / kWidest * kWidest, seen.end, [=](int64_t i, Floats totals) {
        const Floats weight = nearest_bf16(exp((load(scores + i) - peak) * scale, kLeast));
        store_exactly(weights + i, weight);
        return totals + weight;
    });
}

// Adds weighted values to some columns of `mixed`, for `pairs` of positions. `keep` selects halves of each pair.
template <int Rows, int Vectors, Pair keep>
INLINE void mix_columns(float* mixed, const Operand* weights, const Segment& segment, Range pairs, int64_t column) {
    const int64_t width = segment.padded_dim;
    Floats sums[Rows][Vectors];
    UNROLL for (int row = 0; row < Rows; ++row)
        UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = load(mixed + row * width + column + v * kLanes);
    for (int64_t pair = pairs.begin; pair < pairs.end;) {
        const Pair* values = segment.values(pair) + column;
        const int64_t ahead = segment.values(pair + kSlab / 2) - segment.values(pair);
        const int64_t slab_end = std::min(pairs.end, (pair | (kSlab / 2 - 1)) + 1);
        _Pragma("GCC unroll 1") for (; pair < slab_end; ++pair, values += width) {
            Words both[Vectors];
            UNROLL for (int v = 0; v < Vectors; ++v) both[v] = load<Words>(values + v * kLanes) & keep;
            UNROLL for (int i = 0; i < Vectors * kLanes; i += 16) prefetch_near(values + ahead + i);
            add_products(sums, both, weights + 2 * pair, kSegment);
        }
    }
    UNROLL for (int row = 0; row < Rows; ++row)
        UNROLL for (int v = 0; v < Vectors; ++v) store(mixed + row * width + column + v * kLanes, sums[row][v]);
}

template <int Rows, Pair keep = 0xFFFFFFFF>
void mix(float* mixed, const Operand* weights, const Segment& segment, Range pairs) {
    constexpr int kVectors = Rows <= kBlockRows / 2 ? 4 : 2;
    const int64_t width = segment.value_dim;
    int64_t column = 0;
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
        mix_columns<Rows, kVectors, keep>(mixed, weights, segment, pairs, column);
    for (; column < width; column += kLanes) mix_columns<Rows, 1, keep>(mixed, weights, segment, pairs, column);
}

// One query's values over any positions. A pair that straddles an end has its other half selected away.
inline void mix_alone(float* mixed, const Operand* weights, const Segment& segment, Range positions) {
    if (positions.empty()) return;
    const Range whole{(positions.begin + 1) / 2, positions.end / 2};
    if (positions.begin % 2) mix<1, 0xFFFF0000>(mixed, weights, segment, {whole.begin - 1, whole.begin});
    if (!whole.empty()) mix<1>(mixed, weights, segment, whole);
    if (positions.end % 2) mix<1, 0x0000FFFF>(mixed, weights, segment, {whole.end, whole.end + 1});
}

// Each query's values from left to right: alone, then together over the pairs that all see, then alone again.
inline void mix_block(float* mixed, const Operand (*weights)[kSegment], const Segment& segment, const Range* seen,
                      int64_t queries) {
    const int64_t width = segment.padded_dim;
    std::fill_n(mixed, queries * width, 0.f);
    Range shared{0, kSegment / 2};
    for (int64_t q = 0; q < queries; ++q)
        shared = {std::max(shared.begin, (seen[q].begin + 1) / 2), std::min(shared.end, seen[q].end / 2)};
    if (shared.empty()) {
        for (int64_t q = 0; q < queries; ++q) mix_alone(mixed + q * width, weights[q], segment, seen[q]);
        return;
    }
    for (int64_t q = 0; q < queries; ++q)
        mix_alone(mixed + q * width, weights[q], segment, {seen[q].begin, 2 * shared.begin});
    with_constant_rows(queries, [&](auto rows) { mix<rows()>(mixed, weights[0], segment, shared); });
    for (int64_t q = 0; q < queries; ++q)
        mix_alone(mixed + q * width, weights[q], segment, {2 * shared.end, seen[q].end});
}

}  // namespace baton::BATON_TIER
