// Kernels that treat each head of a row by itself.
#pragma once

#include "linear.h"

namespace baton::BATON_TIER {

struct Rotate {
    Heads out, x;
    Table<float> rotation;
    Batch batch;
    int64_t interleaved;
};

inline void rotate(const Rotate& args, const Context& context) {
    const int64_t half = args.x.width() / 2, step = args.interleaved ? 2 : 1, apart = args.interleaved ? 1 : half;
    context.pool.for_rows(args.batch.token_count, kLanes * args.x.heads * half, [&](int64_t token) {
        const float *cos = args.rotation[args.batch.positions[token]].data, *sin = cos + half;
        for (int64_t head = 0; head < args.x.heads; ++head) {
            const float* x = args.x.at(token, head);
            float* out = args.out.at(token, head);
            for (int64_t i = 0; i < half; ++i, x += step, out += step) {
                const float a = x[0], b = x[apart];
                out[0] = a * cos[i] - b * sin[i];
                out[apart] = b * cos[i] + a * sin[i];
            }
        }
    });
}

struct LinearByHead {
    Heads out, x;
    Matrix weight;
    Count count;
};

// A tile is one head, for a group of row blocks. A panel at its edge may also hold a neighbour's outputs.
template <class Product>
void linear_by_head_with(const LinearByHead& args, const Context& context) {
    if (args.count <= 0) return;
    const Matrix& weight = args.weight;
    const RowBlocks split(args.count, Product::kRows);
    const int64_t block_size = Product::block_size(weight.inputs), width = args.out.width();
    context.pool.for_tiles(args.x.heads * split.groups, [&](Tile tile) {
        const int64_t head = tile.index / split.groups, group = tile.index % split.groups;
        const int64_t begin = split.first_block(group), end = split.first_block(group + 1);
        static thread_local Scratch<typename Product::Input> scratch;
        auto* operands = scratch.take((end - begin) * block_size);
        for (int64_t block = begin; block < end; ++block)
            for (int64_t row = 0; row < split.rows_in(block); ++row)
                Product::fill(operands + (block - begin) * block_size, row,
                              args.x.at(block * split.block_rows + row, head), weight.inputs);
        for (int64_t panel = head * width / kPanel; panel * kPanel < (head + 1) * width; ++panel) {
            const int64_t left = panel * kPanel - head * width, skipped = std::max<int64_t>(-left, 0);
            const int64_t columns = std::min<int64_t>(kPanel, width - left) - skipped;
            const auto* weights = weight.panel<typename Product::Weights>(panel);
            Upcoming upcoming{weight.panel<char>((panel + 1) % weight.panels()), end - begin};
            for (int64_t block = begin; block < end; ++block) {
                alignas(64) float products[Product::kRows + 1][kPanel];  // a spare row, for loads that start late
                with_constant_rows<Product::kRows>(split.rows_in(block), [&](auto rows) {
                    Product::template multiply<rows()>(products, operands + (block - begin) * block_size, weights,
                                                       weight.chunks(), upcoming);
                });
                for (int64_t row = 0; row < split.rows_in(block); ++row) {
                    float* out = args.out.at(block * split.block_rows + row, head) + left + skipped;
                    for (int64_t i = 0; i < columns; i += kLanes)
                        store_some(out + i, load(&products[row][skipped + i]), columns - i);
                }
            }
        }
    });
}

inline void linear_by_head(const LinearByHead& args, const Context& context) {
    if (!args.weight.quantized) return linear_by_head_with<PairProduct>(args, context);
    if (!ran_without_vnni("linear_by_head", &args, context)) linear_by_head_with<ByteProduct>(args, context);
}

}  // namespace baton::BATON_TIER
