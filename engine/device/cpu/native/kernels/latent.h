// Latent attention. All heads read the same keys, so a segment's slabs are built once for many blocks of queries.
// A token's keys are numbered from 0: those of its selection, or all from the layer's first position on.
#pragma once

#include "attention.h"
#include "linear.h"
#include "slabs.h"

namespace baton::BATON_TIER {

struct AttendLatent {
    Heads out, queries;
    Table<Bf16> kv;
    Batch batch;
    Table<int32_t> selection;
    double scale;
    int64_t first, outputs_only;

    bool selects() const { return selection.data != nullptr; }
    int64_t targets() const { return outputs_only ? batch.output_count : batch.token_count; }
    int64_t token_of(int64_t target) const { return outputs_only ? batch.output_index[target] : target; }
    int64_t row_of(int64_t target) const { return batch.token_rows[token_of(target)]; }

    int64_t keys_of(int64_t target) const {
        const int64_t all = std::max<int64_t>(batch.positions[token_of(target)] + 1 - first, 0);
        return selects() ? std::min(all, selection.columns) : all;
    }
};

constexpr int kLatentSegment = 128;  // keys; part of what a reply depends on. Their slabs fit an L2 cache.
constexpr int kGroupQueries = 128;   // enough to make building the slabs cheap

// The queries of some targets that share their keys, numbered target * heads + head.
class LatentGroup {
public:
    LatentGroup(const AttendLatent& args, Range targets)
        : args_(&args), targets_(targets), width_(round_up(args.queries.width(), 16)),
          split_(targets.size() * args.queries.heads, kBlockRows) {}

    int64_t blocks() const { return split_.blocks; }
    int64_t size() const { return blocks() * Partial::size(width_); }  // of a partial for each block

    int64_t segments() const { return ceil_div(most_keys(), kLatentSegment); }

    // Valid until this thread next calls it.
    const Operand* operands() const {
        const int64_t dim = args_->queries.width(), heads = args_->queries.heads, size = block_operands(dim);
        static thread_local Scratch<Operand> scratch;
        Operand* operands = scratch.take(blocks() * size);
        for (int64_t q = 0; q < split_.rows; ++q)
            fill_block_row(operands + q / split_.block_rows * size, q % split_.block_rows,
                           args_->queries.at(args_->token_of(target_of(q)), q % heads), dim);
        return operands;
    }

    void clear(float* memory) const {
        for (int64_t block = 0; block < blocks(); ++block) std::fill_n(partial(memory, block).totals, kBlockRows, 0.f);
    }

    // Adds a segment to what `gathered` holds of those before it.
    void attend_to(int64_t segment_index, const Operand* operands, float* gathered) const {
        const AttendLatent& args = *args_;
        const int64_t base = segment_index * kLatentSegment, dim = args.queries.width();
        const auto up_to = [&](int64_t keys) { return Range{0, std::clamp<int64_t>(keys - base, 0, kLatentSegment)}; };
        const Range all = up_to(most_keys());
        if (all.empty()) return;
        const Vectors vectors{args.kv, args.batch, args.row_of(targets_.begin), dim};
        const Segment segment = build_segment(all, dim, args.out.width(), [&](int64_t slot) {
            const int64_t key = base + slot;
            return vectors.at(args.selects() ? args.selection[args.token_of(targets_.begin)][key] : args.first + key);
        });
        static thread_local Scratch<float> scratch;
        const Partial part(scratch.take(Partial::size(width_)));
        for (int64_t block = 0; block < blocks(); ++block, operands += block_operands(dim)) {
            const int64_t count = split_.rows_in(block), first = block * split_.block_rows;
            Range seen[kBlockRows];
            for (int64_t q = 0; q < count; ++q) seen[q] = up_to(args.keys_of(target_of(first + q)));
            const Range range = hull(seen, count);
            if (range.empty()) continue;
            std::fill_n(part.totals, kBlockRows, 0.f);
            gather_segment(part, operands, segment, seen, range, count, float(args.scale), 0);
            fold_partial(partial(gathered, block), part, count, width_, float(args.scale));
        }
    }

    void fold(int64_t block, float* gathered, float* later) const {
        const int64_t count = split_.rows_in(block);
        fold_partial(partial(gathered, block), partial(later, block), count, width_, float(args_->scale));
    }

    void write(int64_t block, float* gathered) const {
        const Partial from = partial(gathered, block);
        const int64_t dim = args_->out.width();
        for (int64_t row = 0, q = block * split_.block_rows; row < split_.rows_in(block); ++row, ++q) {
            float *out = args_->out.at(target_of(q), q % args_->queries.heads), total = from.totals[row];
            for (int64_t i = 0; i < dim; i += kLanes)
                store_some(out + i, total == 0 ? Floats{} : load(from.mixed + row * width_ + i) / total, dim - i);
        }
    }

private:
    int64_t target_of(int64_t query) const { return targets_.begin + query / args_->queries.heads; }
    Partial partial(float* memory, int64_t block) const { return Partial(memory + block * Partial::size(width_)); }

    int64_t most_keys() const {
        int64_t most = 0;
        for (int64_t target = targets_.begin; target < targets_.end; ++target)
            most = std::max(most, args_->keys_of(target));
        return most;
    }

    const AttendLatent* args_;
    Range targets_;
    int64_t width_;
    RowBlocks split_;
};

inline void attend_alone(const LatentGroup& group) {
    static thread_local Scratch<float> scratch;
    float* gathered = scratch.take(group.size());
    const Operand* operands = group.operands();
    group.clear(gathered);
    for (int64_t segment = 0; segment < group.segments(); ++segment) group.attend_to(segment, operands, gathered);
    for (int64_t block = 0; block < group.blocks(); ++block) group.write(block, gathered);
}

// The same sums, with a tile for each segment. They go in waves, which bounds the memory for their results.
inline void attend_together(const LatentGroup& group, Pool& pool) {
    constexpr int64_t kFloatsPerThread = 1 << 19;
    const int64_t segments = group.segments(), size = group.size();
    const int64_t wave = std::min(segments, pool.share() * ceil_div(kFloatsPerThread, size));
    static thread_local Scratch<float> scratch;
    float* gathered = scratch.take((1 + wave) * size);
    const Operand* operands = group.operands();
    group.clear(gathered);
    for (int64_t first = 0; first < segments; first += wave) {
        const int64_t count = std::min(wave, segments - first);
        pool.for_tiles(count, [&](Tile tile) {
            float* part = gathered + (1 + tile.index) * size;
            group.clear(part);
            group.attend_to(first + tile.index, operands, part);
        });
        pool.for_rows(group.blocks(), count * size / group.blocks(), [&](int64_t block) {
            for (int64_t part = 1; part <= count; ++part) group.fold(block, gathered, gathered + part * size);
            if (first + count == segments) group.write(block, gathered);
        });
    }
}

inline void attend_latent(const AttendLatent& args, const Context& context) {
    const int64_t targets = args.targets(), threads = context.pool.share();
    const int64_t most = args.selects() ? 1 : std::max<int64_t>(kGroupQueries / args.queries.heads, 1);
    std::vector<LatentGroup> groups;
    int64_t work = 0;
    for (int64_t begin = 0, end = 0; begin < targets; begin = end) {
        while (end < std::min(targets, begin + most) && args.row_of(end) == args.row_of(begin)) ++end;
        const LatentGroup& group = groups.emplace_back(args, Range{begin, end});
        work += group.blocks() * group.segments();
    }
    const auto would_hold_up = [&](const LatentGroup& group) {
        return threads > 1 && group.segments() > 1 && 2 * threads * group.blocks() * group.segments() > work;
    };
    context.pool.for_tiles(groups.size(), [&](Tile tile) {
        if (!would_hold_up(groups[tile.index])) attend_alone(groups[tile.index]);
    });
    for (const LatentGroup& group : groups)
        if (would_hold_up(group)) attend_together(group, context.pool);
}

}  // namespace baton::BATON_TIER
