// Paged attention. A block of queries of one row and KV head is folded over its segments from left to right.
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
    int64_t padded_dim() const { return round_up(layer.head_dim, 16); }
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

// The smallest range that holds all of `ranges` that are not empty.
inline Range hull(const Range* ranges, int64_t count) {
    Range all{std::numeric_limits<int32_t>::max(), 0};
    for (int64_t i = 0; i < count; ++i)
        if (!ranges[i].empty()) all = {std::min(all.begin, ranges[i].begin), std::max(all.end, ranges[i].end)};
    return all;
}

// What a block's queries have gathered from some segments. A query that saw nothing there has a total of 0.
struct Partial {
    float *peaks, *totals, *mixed;

    static int64_t size(int64_t width) { return 32 + kBlockRows * width; }
    explicit Partial(float* memory) : peaks(memory), totals(memory + 16), mixed(memory + 32) {}
};

// Fills a cleared `part`. `range` is the hull of what the queries see.
INLINE void gather_segment(Partial part, const Operand* operands, const Segment& segment, const Range* seen, Range range,
                           int64_t count, float scale, float cap) {
    alignas(64) float scores[kBlockRows][kSegment];
    alignas(64) Operand weights[kBlockRows][kSegment];
    with_constant_rows(count, [&](auto rows) { score<rows()>(scores, operands, segment, range); });
    if (cap != 0)  // scores are not scaled yet
        for (int64_t q = 0; q < count; ++q)
            if (!seen[q].empty()) cap_scores(scores[q], seen[q], cap / scale);
    for (int64_t q = 0; q < count; ++q)
        if (!seen[q].empty()) part.peaks[q] = mask_and_find_peak(scores[q], seen[q]);
    for (int64_t q = 0; q < count; ++q)
        if (!seen[q].empty()) part.totals[q] = weigh(weights[q], scores[q], seen[q], part.peaks[q], scale);
    mix_block(part.mixed, weights, segment, seen, count);
}

// Adds a segment to what was gathered from the segments before it.
INLINE void fold_partial(Partial gathered, Partial part, int64_t count, int64_t width, float scale) {
    for (int64_t q = 0; q < count; ++q) {
        if (part.totals[q] == 0) continue;
        float* sum = gathered.mixed + q * width;
        const float* mixed = part.mixed + q * width;
        if (gathered.totals[q] == 0) {
            for (int64_t i = 0; i < width; i += kLanes) store(sum + i, load(mixed + i));
            gathered.peaks[q] = part.peaks[q], gathered.totals[q] = part.totals[q];
            continue;
        }
        const float peak = std::max(gathered.peaks[q], part.peaks[q]);
        const Floats old_share = exp(splat((gathered.peaks[q] - peak) * scale));
        const Floats new_share = exp(splat((part.peaks[q] - peak) * scale));
        for (int64_t i = 0; i < width; i += kLanes)
            store(sum + i, fma(load(mixed + i), new_share, load(sum + i) * old_share));
        gathered.peaks[q] = peak;
        gathered.totals[q] = gathered.totals[q] * old_share[0] + part.totals[q] * new_share[0];
    }
}

// One block of queries, of one KV head.
class BlockAttention {
public:
    BlockAttention(const Attend& args, const QueryBlock& block, int64_t kv_head)
        : args_(args), block_(block), kv_head_(kv_head), dim_(args.layer.head_dim), width_(args.padded_dim()),
          scale_(args.layer.scale != 0 ? float(args.layer.scale) : 1 / std::sqrt(float(dim_))) {
        const Attention& layer = args.layer;
        const int64_t group = args.group();
        for (int64_t q = 0, target = block.first / group, head = block.first % group; q < block.count; ++q) {
            const int64_t token = args.token_of(target), column = (kv_head * group + head) * dim_;
            const int64_t end = int64_t(args.batch.positions[token]) + 1;
            visible_[q] = {std::max({int64_t(0), layer.first, layer.window ? end - layer.window : 0}), end};
            queries_[q] = args.qkv[token].data + column;
            outs_[q] = args.out[target].data + column;
            if (++head == group) head = 0, ++target;
        }
    }

    Range segments() const {
        const Range all = hull(visible_, block_.count);
        return all.empty() ? Range{0, 0} : Range{all.begin / kSegment, ceil_div(all.end, kSegment)};
    }

    // Valid until this thread next calls it.
    const Operand* operands() const {
        static thread_local Scratch<Operand> scratch;
        Operand* operands = scratch.take(block_operands(dim_));
        for (int64_t q = 0; q < block_.count; ++q) fill_block_row(operands, q, queries_[q], dim_);
        return operands;
    }

    void clear(Partial partial) const { std::fill_n(partial.totals, kBlockRows, 0.f); }

    void attend_to(int64_t segment_index, const Operand* operands, Partial part) const {
        const int64_t base = segment_index * kSegment, count = block_.count;
        Range seen[kBlockRows];
        for (int64_t q = 0; q < count; ++q)
            seen[q] = {std::max(visible_[q].begin, base) - base, std::min(visible_[q].end, base + kSegment) - base};
        clear(part);
        const Range range = hull(seen, count);
        if (range.empty()) return;
        Segment segment{dim_, width_, width_, {}};
        find_slabs(segment, args_, block_.row, kv_head_, base, range);

        gather_segment(part, operands, segment, seen, range, count, scale_, float(args_.layer.soft_cap));
    }

    void fold(Partial gathered, Partial part) const { fold_partial(gathered, part, block_.count, width_, scale_); }

    void write(Partial gathered) const {
        for (int64_t q = 0; q < block_.count; ++q) {
            const float* sum = gathered.mixed + q * width_;
            float total = gathered.totals[q];
            if (args_.layer.sinks.data != nullptr && total != 0) {
                const float sink = args_.layer.sinks[kv_head_ * args_.group() + (block_.first + q) % args_.group()];
                total += exp(at_most(88, splat(sink - gathered.peaks[q] * scale_)))[0];
            }
            for (int64_t i = 0; i < dim_; i += kLanes)
                store_some(outs_[q] + i, total == 0 ? Floats{} : load(sum + i) / total, dim_ - i);
        }
    }

private:
    const Attend& args_;
    const QueryBlock block_;
    const int64_t kv_head_, dim_, width_;
    const float scale_;
    Range visible_[kBlockRows];
    const float* queries_[kBlockRows];
    float* outs_[kBlockRows];
};

// Every block of every KV head. Heads are outermost, so that neighbouring tiles read the same keys.
class BlockList {
public:
    explicit BlockList(const Attend& args) : args_(args) {
        const int64_t targets = std::max<int64_t>(args.targets(), 0), group = args.group();
        static thread_local Scratch<QueryBlock> scratch;
        blocks_ = scratch.take(targets * ceil_div(group, kBlockRows));
        const auto row_of = [&](int64_t target) { return args.batch.token_rows[args.token_of(target)]; };
        for (int64_t begin = 0, end = 0; begin < targets; begin = end) {
            while (end < targets && row_of(end) == row_of(begin)) ++end;
            for (int64_t first = begin * group; first < end * group; first += kBlockRows)
                blocks_[per_head_++] = {row_of(begin), first, std::min<int64_t>(kBlockRows, end * group - first)};
        }
    }

    int64_t size() const { return per_head_ * args_.layer.kv_heads; }
    BlockAttention operator[](int64_t index) const { return {args_, blocks_[index % per_head_], index / per_head_}; }

    int64_t most_segments() const {
        int64_t most = 0;
        for (int64_t index = 0; index < per_head_; ++index) most = std::max(most, (*this)[index].segments().size());
        return most;
    }

private:
    const Attend& args_;
    QueryBlock* blocks_;
    int64_t per_head_ = 0;
};

inline void attend_by_block(const BlockList& blocks, int64_t partial_size, Pool& pool) {
    pool.for_tiles(blocks.size(), [&](Tile tile) {
        static thread_local Scratch<float> scratch;
        float* memory = scratch.take(2 * partial_size);
        const Partial gathered(memory), part(memory + partial_size);
        const BlockAttention block = blocks[tile.index];
        const Operand* operands = block.operands();
        const Range segments = block.segments();
        block.clear(gathered);
        for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
            block.attend_to(segment, operands, part);
            block.fold(gathered, part);
        }
        block.write(gathered);
    });
}

// The same sums as `attend_by_block`, with a tile for each segment, and the folding done afterwards.
inline void attend_by_segment(const BlockList& blocks, int64_t segments, int64_t partial_size, Pool& pool) {
    // In waves, or many threads on a long context would need hundreds of megabytes that no budget counts.
    constexpr int64_t kTilesPerThread = 128;
    const int64_t wave = std::min(blocks.size(), ceil_div(kTilesPerThread * pool.share(), segments));
    static thread_local Scratch<float> scratch;
    float* memory = scratch.take(wave * segments * partial_size);
    const auto partial = [&](int64_t index) { return Partial(memory + index * partial_size); };
    for (int64_t first = 0; first < blocks.size(); first += wave) {
        const int64_t count = std::min(wave, blocks.size() - first);
        pool.for_tiles(count * segments, [&](Tile tile) {
            const BlockAttention block = blocks[first + tile.index / segments];
            block.attend_to(block.segments().begin + tile.index % segments, block.operands(), partial(tile.index));
        });
        pool.for_rows(count, segments * partial_size, [&](int64_t index) {
            const BlockAttention block = blocks[first + index];
            const Partial gathered = partial(index * segments);
            for (int64_t later = 1; later < segments; ++later) block.fold(gathered, partial(index * segments + later));
            block.write(gathered);
        });
    }
}

inline void attend(const Attend& args, const Context& context) {
    const BlockList blocks(args);
    const int64_t partial_size = Partial::size(args.padded_dim()), threads = context.pool.share();
    const bool too_few_blocks = threads > 1 && blocks.size() < 3 * threads;
    const int64_t segments = too_few_blocks ? blocks.most_segments() : 0;
    if (segments > 1) attend_by_segment(blocks, segments, partial_size, context.pool);
    else attend_by_block(blocks, partial_size, context.pool);
}

}  // namespace baton::BATON_TIER
