// The sparse indexer: which positions each token attends to.
#pragma once

#include <numeric>

#include "../runtime/pool.h"
#include "slabs.h"

namespace baton::BATON_TIER {

struct SelectPositions {
    Table<int32_t> selection;
    Heads queries;
    Activations weights;
    Table<Bf16> keys;
    Batch batch;
    int64_t first;

    int64_t candidates(int64_t token) const { return std::max<int64_t>(batch.positions[token] + 1 - first, 0); }
    int64_t to_rank(int64_t token) const { return candidates(token) > selection.columns ? candidates(token) : 0; }
};

// Of some of a token's candidates, the first of which begins a segment. Heads are added in order.
inline void rank_positions(float* ranks, const SelectPositions& args, int64_t token, Range some) {
    const int64_t dim = args.queries.width(), heads = args.queries.heads, size = block_operands(dim);
    static thread_local Scratch<Operand> scratch;
    Operand* operands = scratch.take(ceil_div(heads, kBlockRows) * size);
    for (int64_t head = 0; head < heads; ++head)
        fill_block_row(operands + head / kBlockRows * size, head % kBlockRows, args.queries.at(token, head), dim);
    const Vectors keys{args.keys, args.batch, args.batch.token_rows[token], dim};
    const float* weights = args.weights[token].data;
    for (int64_t base = some.begin; base < some.end; base += kSegment) {
        const Range range{0, std::min<int64_t>(kSegment, some.end - base)};
        const Segment segment =
            build_segment(range, dim, 0, [&](int64_t slot) { return keys.at(args.first + base + slot); });
        std::fill_n(ranks + base, kSegment, 0.f);
        for (int64_t head = 0; head < heads; head += kBlockRows) {
            const int64_t count = std::min<int64_t>(kBlockRows, heads - head);
            alignas(64) float scores[kBlockRows][kSegment];
            const Operand* block = operands + head / kBlockRows * size;
            with_constant_rows(count, [&](auto rows) { score<rows()>(scores, block, segment, range); });
            for (int64_t i = 0; i < range.end; i += kLanes) {
                Floats rank = load(ranks + base + i);
                for (int64_t row = 0; row < count; ++row)  // `max` keeps a NaN that comes second
                    rank = fma(max(Floats{}, load(&scores[row][i])), splat(weights[head + row]), rank);
                if (head + count == heads) rank = rank == rank ? rank : splat(-kInfinity);
                store(ranks + base + i, rank);
            }
        }
    }
}

inline void keep_highest(const Ints chosen, const float* ranks, int64_t count, int64_t first) {
    static thread_local Scratch<float> scratch;
    float* sorted = scratch.take(count);
    std::copy_n(ranks, count, sorted);
    std::nth_element(sorted, sorted + chosen.size - 1, sorted + count, std::greater<>());
    const float cut = sorted[chosen.size - 1];
    int64_t ties = std::count(sorted, sorted + chosen.size, cut), kept = 0;
    for (int64_t i = 0; i < count; ++i)
        if (ranks[i] > cut || (ranks[i] == cut && ties-- > 0)) chosen[kept++] = int32_t(first + i);
}

// Tokens go in waves, which bounds the memory for their ranks.
inline void select_positions(const SelectPositions& args, const Context& context) {
    constexpr int64_t kTile = 2 * kSegment;
    const int64_t tokens = args.batch.token_count, wave = 8 * context.pool.share();
    for (int64_t begin = 0; begin < tokens; begin += wave) {
        const int64_t count = std::min(wave, tokens - begin);
        int64_t tiles = 0;  // for each token
        for (int64_t i = 0; i < count; ++i) tiles = std::max(tiles, ceil_div(args.to_rank(begin + i), kTile));
        static thread_local Scratch<float> scratch;
        float* ranks = scratch.take(count * tiles * kTile);
        context.pool.for_tiles(tiles * count, [&](Tile tile) {  // neighbours read the same keys
            const int64_t i = tile.index % count, start = tile.index / count * kTile;
            const Range some{start, std::min(start + kTile, args.to_rank(begin + i))};
            if (!some.empty()) rank_positions(ranks + i * tiles * kTile, args, begin + i, some);
        });
        context.pool.for_rows(count, kLanes * tiles * kTile, [&](int64_t i) {
            const Ints chosen = args.selection[begin + i];
            const int64_t candidates = args.candidates(begin + i);
            if (candidates > chosen.size) keep_highest(chosen, ranks + i * tiles * kTile, candidates, args.first);
            else std::iota(chosen.data, chosen.data + candidates, int32_t(args.first));
        });
    }
}

}  // namespace baton::BATON_TIER
