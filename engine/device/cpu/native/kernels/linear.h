// Matrix products with packed weights. A tile is one panel of weights times a group of row blocks.
#pragma once

#include "../runtime/pool.h"
#include "activation.h"
#include "bytes.h"
#include "codes.h"
#include "low_rank.h"
#include "nibbles.h"
#include "product.h"
#include "scratch.h"
#include "tables.h"

namespace baton::BATON_TIER {

struct Linear {
    Activations out, x;
    Matrix weight;
    Count count;
    Reals bias;
    int64_t add;
    double scale;
    Activation activation;
    const float* const* deltas;  // null, or for each row null or what its adapter adds; the kernel sets it
    LowRank delta;
};

constexpr int kGroupBlocks = 16;  // few enough that a group's operands stay cached while the panels pass

// The output's lines are often in another core's cache. They can travel while the block is multiplied.
INLINE void prefetch_outputs(const Linear& args, int64_t first_row, int64_t rows, int64_t panel) {
    const float* out = args.out.data + first_row * args.out.stride + panel * args.weight.panel_outputs();
    for (int64_t row = 0; row < rows; ++row, out += args.out.stride) {
        __builtin_prefetch(out, 1);
        __builtin_prefetch(out + args.weight.panel_outputs() - 1, 1);
    }
    for (int64_t row = first_row; args.deltas != nullptr && row < first_row + rows; ++row) {
        if (args.deltas[row] == nullptr) continue;
        const float* delta = args.deltas[row] + panel * args.weight.panel_outputs();
        prefetch_near(delta);
        prefetch_near(delta + (args.weight.gated ? args.weight.outputs : kPanel / 2));
    }
}

inline void finish_block(const Linear& args, const float (*products)[kPanel], int64_t first_row, int64_t rows,
                         int64_t panel) {
    const int64_t first = panel * args.weight.panel_outputs();
    const int64_t width = std::min(args.weight.panel_outputs(), args.weight.outputs - first);
    const bool gated = args.weight.gated, alone = args.activation.curve == Curve::kSquaredRelu, add = args.add;
    const float *bias = args.bias.data, scale = float(args.scale);
    const Gate gate(args.activation);
    const int64_t stride = args.out.stride;
    float* out = args.out.data + first_row * stride + first;
    for (int64_t row = 0; row < rows; ++row, out += stride) {
        const float* delta = args.deltas != nullptr ? args.deltas[first_row + row] : nullptr;
        for (int64_t i = 0; i < width; i += kLanes) {
            Floats value = load(&products[row][i]);
            if (delta != nullptr) value += load_some(delta + first + i, width - i);
            if (bias != nullptr) value += load_some(bias + first + i, width - i);
            if (gated) {
                Floats up = load(&products[row][i + kPanel / 2]);
                if (delta != nullptr) up += load_some(delta + args.weight.outputs + first + i, width - i);
                if (bias != nullptr) up += load_some(bias + args.weight.outputs + first + i, width - i);
                value = gate(value, up);
            } else if (alone) {
                value = gate(value, value);
            }
            value *= scale;
            if (add) value += load_some(out + i, width - i);
            store_some(out + i, value, width - i);
        }
    }
}

// How the live rows divide into blocks, and blocks into groups, as evenly as they can.
struct RowBlocks {
    int64_t rows, blocks, block_rows, groups;

    RowBlocks(int64_t live, int64_t most_rows)
        : rows(live),
          blocks(ceil_div(live, most_rows)),
          block_rows(ceil_div(live, blocks)),
          groups(ceil_div(blocks, kGroupBlocks)) {}

    int64_t rows_in(int64_t block) const { return std::min(block_rows, rows - block * block_rows); }
    int64_t first_block(int64_t group) const { return group * blocks / groups; }
};

// After its last tile a lane goes on to its first of the next matrix, which the small kernels between leave cached.
inline Upcoming upcoming_after(Tile tile, const Matrix& weight, const Linear* following, int64_t groups,
                               int64_t passes) {
    const Matrix& matrix = tile.ends_lane && following != nullptr ? following->weight : weight;
    const int64_t next = tile.ends_lane ? lane_start(groups * matrix.panels(), tile.lane, tile.lanes) : tile.index + 1;
    const bool known = !tile.ends_lane || following != nullptr;
    return {matrix.panel<char>(next % matrix.panels()), known ? passes : 0};
}

// What a product is told of a matrix, to size and fill its blocks.
template <class Product>
INLINE decltype(auto) shape_for(const Matrix& weight) {
    if constexpr (std::is_same_v<Product, CodeProduct>) return (weight);
    else return weight.inputs;
}

// Calls work(Product) with the one that reads `weight`.
template <class Work>
INLINE void with_product(const Matrix& weight, const Work& work) {
    if (weight.is_coded() && weight.quantized) work(NibbleProduct{});
    else if (weight.is_coded()) work(CodeProduct{});
    else if (weight.quantized) work(ByteProduct{});
    else work(PairProduct{});
}

// Not inlined, so that the experts share its code.
template <class Product>
__attribute__((noinline)) void multiply_tile(const Linear& args, const RowBlocks& split,
                                             const typename Product::Input* operands, int64_t begin, int64_t end,
                                             int64_t panel, Upcoming upcoming) {
    const int64_t block_size = Product::block_size(args.weight.inputs), chunks = args.weight.chunks();
    const auto* weights = args.weight.panel<typename Product::Weights>(panel);
    for (int64_t block = begin; block < end; ++block) {
        alignas(64) float products[Product::kRows][kPanel];
        prefetch_outputs(args, block * split.block_rows, split.rows_in(block), panel);
        with_constant_rows<Product::kRows>(split.rows_in(block), [&](auto rows) {
            Product::template multiply<rows()>(products, operands + block * block_size, weights, chunks, upcoming);
        });
        finish_block(args, products, block * split.block_rows, split.rows_in(block), panel);
    }
}

template <>
__attribute__((noinline)) void multiply_tile<CodeProduct>(const Linear& args, const RowBlocks& split,
                                                          const CodeProduct::Input* operands, int64_t begin,
                                                          int64_t end, int64_t panel, Upcoming upcoming) {
    const int64_t first = begin * split.block_rows, rows = std::min(split.rows, end * split.block_rows) - first;
    alignas(64) CodeProduct::Totals totals[kGroupBlocks];
    prefetch_outputs(args, first, split.rows_in(begin), panel);
    CodeProduct::multiply(totals, operands + begin * CodeProduct::block_size(args.weight), rows, split.block_rows,
                          args.weight, panel, upcoming);
    for (int64_t block = begin; block < end; ++block) {
        if (block + 1 < end) prefetch_outputs(args, (block + 1) * split.block_rows, split.rows_in(block + 1), panel);
        finish_block(args, totals[block - begin], block * split.block_rows, split.rows_in(block), panel);
    }
}

// For a lone row, a tile may be several panels, so far apart that the next tile goes on reading where each ends.
// A matrix's last panel stands in for those past it.
template <class Product>
void multiply_panels(const Linear& args, const typename Product::Input* operands, int64_t tile) {
    const Matrix& weight = args.weight;
    const int64_t count = weight.panels(), apart = ceil_div(count, kAbreast);
    const typename Product::Weights* panels[kAbreast];
    for (int side = 0; side < kAbreast; ++side)
        panels[side] = weight.panel<typename Product::Weights>(std::min(tile + side * apart, count - 1));
    alignas(64) float products[kAbreast][1][kPanel];
    Product::multiply_abreast(products, operands, panels, weight.chunks());
    for (int64_t side = 0; side < kAbreast && tile + side * apart < count; ++side)
        finish_block(args, products[side], 0, 1, tile + side * apart);
}

template <class Product>
void linear_with(const Linear& args, const Context& context) {
    const int64_t live = args.count;
    if (live <= 0) return;
    require(live <= args.out.rows && live <= args.x.rows, "the count exceeds the rows");
    const Matrix& weight = args.weight;
    const RowBlocks split(live, Product::kRows);
    const int64_t block_size = Product::block_size(shape_for<Product>(weight)), panels = weight.panels();

    static thread_local Scratch<typename Product::Input> scratch;
    auto* operands = scratch.take(split.blocks * block_size);
    context.pool.for_rows(split.blocks, split.block_rows * weight.inputs / 2, [&](int64_t block) {
        for (int64_t row = 0; row < split.rows_in(block); ++row)
            Product::fill(operands + block * block_size, row, args.x[block * split.block_rows + row].data,
                          shape_for<Product>(weight));
    });

    if constexpr (!std::is_same_v<Product, CodeProduct>)
        if (live == 1 && reads_faster_abreast())
            return context.pool.for_tiles(ceil_div(panels, kAbreast),
                                          [&](Tile tile) { multiply_panels<Product>(args, operands, tile.index); });

    const auto* following = static_cast<const Linear*>(context.next_arguments());
    context.pool.for_tiles(split.groups * panels, [&](Tile tile) {
        const int64_t group = tile.index / panels, panel = tile.index % panels;
        const int64_t begin = split.first_block(group), end = split.first_block(group + 1);
        const Upcoming upcoming = upcoming_after(tile, weight, following, split.groups, end - begin);
        multiply_tile<Product>(args, split, operands, begin, end, panel, upcoming);
    });
}

// Where AVX-512 lacks its integer products, the avx2 tier's kernel does the work. The bits are the same.
inline bool ran_without_vnni([[maybe_unused]] const char* kernel, [[maybe_unused]] const void* args,
                             [[maybe_unused]] const Context& context) {
#if defined(__AVX512F__)
    if (!__builtin_cpu_supports("avx512vnni")) return kernel_named(avx2::kKernels, kernel)->run(args, context), true;
#endif
    return false;
}

inline bool needs_vnni(const Matrix& weight) { return weight.quantized || weight.is_coded(); }

inline void linear(const Linear& args, const Context& context) {
    if (needs_vnni(args.weight) && ran_without_vnni("linear", &args, context)) return;
    Linear own = args;
    if (const int64_t live = args.count; live > 0 && args.delta.slots.data != nullptr) {
        static thread_local Scratch<const float*> scratch;
        const float** deltas = scratch.take(live);
        const int64_t width = args.weight.outputs * (1 + args.weight.gated);
        adapted_rows(args.delta, live).run_aside(deltas, live, width, args.delta, args.x, context.pool);
        own.deltas = deltas;
    }
    with_product(args.weight, [&](auto product) { linear_with<decltype(product)>(own, context); });
}

}  // namespace baton::BATON_TIER
