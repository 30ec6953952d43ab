// Paged attention. A tile is a block of queries of one row and KV head, folded over its segments from left to right.
// Prefill, decode and verify differ only in how full the blocks are.
#pragma once

#include <cmath>

#include "../runtime/pool.h"
#include "scratch.h"
#include "segment.h"

namespace baton::BATON_TIER {

struct Attend {
    Activations out, qkv;
    Attention layer;
    Batch batch;
    int64_t outputs_only;

    int64_t group() const { return layer.heads / layer.kv_heads; }
    int64_t targets() const { return outputs_only ? batch.output_count : batch.token_count; }
    int64_t token_of(int64_t target) const { return outputs_only ? batch.output_index[target] : target; }
};

// A KV head's queries are numbered target * group + head within the group.
struct QueryBlock {
    int64_t row, first, count;
};

inline void find_slabs(Segment& segment, const Attend& args, int64_t row, int64_t kv_head, int64_t base, Range range) {
    const int64_t first = range.begin / kSlab, last = (range.end - 1) / kSlab, dim = segment.dim;
    if (holds_slabs(args.layer, args.batch)) {
        for (int64_t slab = first; slab <= last; ++slab)
            segment.slabs[slab] =
                reinterpret_cast<const Pair*>(place_of(args.layer, args.batch, row, kv_head, base + slab * kSlab));
    } else {
        static thread_local Scratch<Bf16> scratch;
        const int64_t half = kSlab * segment.padded_dim;
        Bf16* built = scratch.take(kSegmentSlabs * 2 * half);
        for (int64_t at = range.begin; at < range.end; ++at) {
            const Bf16* key = place_of(args.layer, args.batch, row, kv_head, base + at);
            Bf16* slab = built + at / kSlab * 2 * half;
            put_in_slab(slab, slab + half, at % kSlab, segment.padded_dim, key, key + dim, dim);
            segment.slabs[at / kSlab] = reinterpret_cast<const Pair*>(slab);
        }
    }
    std::fill(segment.slabs, segment.slabs + first, segment.slabs[first]);
    std::fill(segment.slabs + last + 1, std::end(segment.slabs), segment.slabs[last]);
}

// Adds a segment to what a query has gathered from the segments before it. A total of 0 means there were none.
inline void fold(float* gathered, Softmax& so_far, const float* mixed, Softmax part, int64_t width, float scale) {
    if (so_far.total == 0) {
        for (int64_t i = 0; i < width; i += kLanes) store(gathered + i, load(mixed + i));
        so_far = part;
        return;
    }
    const float peak = std::max(so_far.peak, part.peak);
    const Floats old_share = exp(splat((so_far.peak - peak) * scale)), new_share = exp(splat((part.peak - peak) * scale));
    for (int64_t i = 0; i < width; i += kLanes)
        store(gathered + i, fma(load(mixed + i), new_share, load(gathered + i) * old_share));
    so_far = {peak, so_far.total * old_share[0] + part.total * new_share[0]};
}

// The smallest range that holds all of `ranges` that are not empty.
inline Range hull(const Range* ranges, int64_t count) {
    Range all{std::numeric_limits<int32_t>::max(), 0};
    for (int64_t i = 0; i < count; ++i)
        if (!ranges[i].empty()) all = {std::min(all.begin, ranges[i].begin), std::max(all.end, ranges[i].end)};
    return all;
}

inline void attend_block(const Attend& args, const QueryBlock& block, int64_t kv_head) {
    const Attention& layer = args.layer;
    const int64_t dim = layer.head_dim, width = round_up(dim, 16), group = args.group(), count = block.count;
    const float scale = 1 / std::sqrt(float(dim));
    static thread_local Scratch<Operand> query_scratch;
    static thread_local Scratch<float> sum_scratch;
    Operand* queries = query_scratch.take(block_operands(dim));
    float *mixed = sum_scratch.take(2 * kBlockRows * width), *gathered = mixed + kBlockRows * width;

    Range visible[kBlockRows];
    float* outs[kBlockRows];
    for (int64_t q = 0; q < count; ++q) {
        const int64_t target = (block.first + q) / group, token = args.token_of(target);
        const int64_t column = (kv_head * group + (block.first + q) % group) * dim;
        const int64_t end = int64_t(args.batch.positions[token]) + 1;
        visible[q] = {std::max({int64_t(0), layer.first, layer.window ? end - layer.window : 0}), end};
        outs[q] = args.out[target].data + column;
        fill_block_row(queries, q, args.qkv[token].data + column, dim);
    }

    Softmax so_far[kBlockRows] = {};
    const Range all = hull(visible, count);
    for (int64_t base = all.begin / kSegment * kSegment; base < all.end; base += kSegment) {
        Range seen[kBlockRows];
        for (int64_t q = 0; q < count; ++q)
            seen[q] = {std::max<int64_t>(visible[q].begin - base, 0), std::min<int64_t>(visible[q].end - base, kSegment)};
        const Range range = hull(seen, count);
        if (range.empty()) continue;
        Segment segment{dim, width, {}};
        find_slabs(segment, args, block.row, kv_head, base, range);

        alignas(64) float scores[kBlockRows][kSegment];
        alignas(64) Operand weights[kBlockRows][kSegment];
        Softmax parts[kBlockRows];
        with_constant_rows(count, [&](auto rows) { score<rows()>(scores, queries, segment, range); });
        for (int64_t q = 0; q < count; ++q)
            if (!seen[q].empty()) parts[q] = weigh(weights[q], scores[q], seen[q], scale);
        mix_block(mixed, weights, segment, seen, count);
        for (int64_t q = 0; q < count; ++q)
            if (!seen[q].empty()) fold(gathered + q * width, so_far[q], mixed + q * width, parts[q], width, scale);
    }

    for (int64_t q = 0; q < count; ++q)
        for (int64_t i = 0; i < dim; i += kLanes)
            store_some(outs[q] + i, visible[q].empty() ? Floats{} : load(gathered + q * width + i) / so_far[q].total,
                       dim - i);
}

inline void attend(const Attend& args, const Context& context) {
    const int64_t targets = args.targets(), group = args.group();
    if (targets <= 0) return;
    static thread_local Scratch<QueryBlock> scratch;
    QueryBlock* blocks = scratch.take(targets * ceil_div(group, kBlockRows));
    const auto row_of = [&](int64_t target) { return args.batch.token_rows[args.token_of(target)]; };
    int64_t count = 0;
    for (int64_t begin = 0, end = 0; begin < targets; begin = end) {
        while (end < targets && row_of(end) == row_of(begin)) ++end;
        for (int64_t first = begin * group; first < end * group; first += kBlockRows)
            blocks[count++] = {row_of(begin), first, std::min<int64_t>(kBlockRows, end * group - first)};
    }
    // Heads are outermost, so that neighbouring tiles read the same keys.
    context.pool.for_tiles(count * args.layer.kv_heads,
                           [&](Tile tile) { attend_block(args, blocks[tile.index % count], tile.index / count); });
}

}  // namespace baton::BATON_TIER
