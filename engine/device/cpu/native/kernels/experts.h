// The experts' products. Many experts share each pass of the threads, and rows are read and written where they lie.
#pragma once

#include <vector>

#include "linear.h"

namespace baton::BATON_TIER {

struct Expert {
    int64_t number;
    Matrix gate_up, down;
};

struct RunExperts {
    Activations out, x, inner;
    Array<Expert> experts;
    Routing routing;
    Count count;
    Table<float> gate_up_biases, down_biases;
    Activation activation;
    LowRank gate_up_delta, down_delta;
};

// One expert's product in a pass. Blocks and tiles are numbered through the whole pass.
struct Share {
    Linear linear;
    Ints index;  // which rows of `linear.x` it reads; optional
    RowBlocks split;
    int64_t first_block, first_tile;
};

// Products with matrices of one shape, each on rows of its own.
template <class Product>
class Pass {
public:
    void clear() { shares_.clear(), rows_ = blocks_ = tiles_ = 0; }

    void add(const Linear& linear, Ints index) {
        const RowBlocks split(linear.out.rows, Product::kRows);
        shares_.push_back({linear, index, split, blocks_, tiles_});
        rows_ += split.rows, blocks_ += split.blocks, tiles_ += split.groups * linear.weight.panels();
    }

    // `following` is the pass whose weights to fetch while this one ends, or null.
    template <class Following = Pass>
    void run(Pool& pool, const Following* following = nullptr) const {
        if (shares_.empty()) return;
        const Share& first = shares_[0];
        const int64_t inputs = first.linear.weight.inputs, panels = first.linear.weight.panels();
        const int64_t block_size = Product::block_size(shape_for<Product>(first.linear.weight));
        static thread_local Scratch<typename Product::Input> scratch;
        auto* operands = scratch.take(blocks_ * block_size);
        pool.for_rows(blocks_, first.split.block_rows * inputs / 2, [&](int64_t block) {
            const auto& [linear, index, split, first_block, first_tile] = share_of(block, &Share::first_block);
            for (int64_t row = 0; row < split.rows_in(block - first_block); ++row) {
                const int64_t at = (block - first_block) * split.block_rows + row;
                Product::fill(operands + block * block_size, row, linear.x[index.data ? index[at] : at].data,
                              shape_for<Product>(linear.weight));
            }
        });
        if constexpr (!std::is_same_v<Product, CodeProduct>)
            if (const int64_t each = ceil_div(panels, kAbreast);
                rows_ == int64_t(shares_.size()) && reads_faster_abreast())
                return pool.for_tiles(rows_ * each, [&](Tile tile) {
                    const int64_t share = tile.index / each;
                    multiply_panels<Product>(shares_[share].linear, operands + share * block_size, tile.index % each);
                });
        pool.for_tiles(tiles_, [&](Tile tile) {
            const auto& [linear, index, split, first_block, first_tile] = share_of(tile.index, &Share::first_tile);
            const int64_t group = (tile.index - first_tile) / panels, panel = (tile.index - first_tile) % panels;
            const int64_t begin = split.first_block(group), end = split.first_block(group + 1);
            Upcoming upcoming{linear.weight.data, 0};
            if (!tile.ends_lane) upcoming = {weights_of(tile.index + 1), end - begin};
            else if (following != nullptr)
                upcoming = {following->weights_of(lane_start(following->tiles_, tile.lane, tile.lanes)), end - begin};
            multiply_tile<Product>(linear, split, operands + first_block * block_size, begin, end, panel, upcoming);
        });
    }

private:
    template <class>
    friend class Pass;

    const Share& share_of(int64_t number, int64_t Share::*first) const {
        return std::partition_point(shares_.begin(), shares_.end(),
                                    [&](const Share& share) { return share.*first <= number; })[-1];
    }

    const char* weights_of(int64_t tile) const {
        const Share& share = share_of(tile, &Share::first_tile);
        return share.linear.weight.template panel<char>((tile - share.first_tile) % share.linear.weight.panels());
    }

    std::vector<Share> shares_;
    int64_t rows_ = 0, blocks_ = 0, tiles_ = 0;
};

inline Activations rows_of(const Activations& all, int64_t first, int64_t count) {
    require(first >= 0 && first + count <= all.rows, "an expert's rows are out of range");
    return {all.data + first * all.stride, count, all.columns, all.stride};
}

// Two passes serve as many experts as `inner` has rows for, which in a decode step is usually all.
template <class First, class Second>
void run_experts_with(const RunExperts& args, const Context& context) {
    static thread_local Pass<First> gate_ups;
    static thread_local Pass<Second> downs;
    static thread_local AdaptedRows adapted_gate_ups, adapted_downs;
    static thread_local Scratch<const float*> scratch;
    const float** deltas = args.down_delta.slots.data != nullptr ? scratch.take(args.inner.rows) : nullptr;
    for (int64_t place = 0; place < args.experts.size;) {
        gate_ups.clear(), downs.clear(), adapted_gate_ups.clear(), adapted_downs.clear();
        int64_t used = 0;
        for (; place < args.experts.size; ++place) {
            const auto& [number, gate_up, down] = args.experts[place];
            const int64_t rows = args.routing.counts[number];
            if (rows <= 0) continue;
            if (used > 0 && used + rows > args.inner.rows) break;
            const Activations inner = rows_of(args.inner, used, rows);
            const Activations out = rows_of(args.out, args.routing.offsets[number], rows);
            const auto bias = [&](const Table<float>& biases) { return biases.data ? biases[place] : Reals{}; };
            gate_ups.add({inner, args.x, gate_up, {}, bias(args.gate_up_biases), false, 1, args.activation,
                          deltas != nullptr ? deltas + used : nullptr, {}},
                         args.routing.tokens[number]);
            downs.add({out, inner, down, {}, bias(args.down_biases), false, 1, {}, nullptr, {}}, {});
            for (int64_t row = 0; deltas != nullptr && row < rows; ++row) {
                const int64_t token = args.routing.tokens[number][row];
                adapted_gate_ups.add(args.gate_up_delta, token, place, token, used + row);
                adapted_downs.add(args.down_delta, token, place, used + row, args.routing.offsets[number] + row);
            }
            used += rows;
        }
        const int64_t width = args.inner.columns * (1 + args.experts[0].gate_up.gated);
        if (deltas != nullptr) adapted_gate_ups.run_aside(deltas, used, width, args.gate_up_delta, args.x, context.pool);
        gate_ups.run(context.pool, &downs);
        downs.run(context.pool);
        adapted_downs.run(args.down_delta, {args.out, args.inner, {}, 1, true}, context.pool);
    }
}

inline void run_experts(const RunExperts& args, const Context& context) {
    if (args.count <= 0 || args.experts.size == 0) return;
    const Expert& any = args.experts[0];
    if ((needs_vnni(any.gate_up) || needs_vnni(any.down)) && ran_without_vnni("run_experts", &args, context)) return;
    with_product(any.gate_up, [&](auto first) {
        with_product(any.down, [&](auto second) {
            run_experts_with<decltype(first), decltype(second)>(args, context);
        });
    });
}

}  // namespace baton::BATON_TIER
