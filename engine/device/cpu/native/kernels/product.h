// The inner step of every matrix product: a few rows of operands times a few vectors of bf16 pairs.
// Each lane is one sum, taken pair by pair, so the shape of the block never shows in its bits. Every tier follows
// vdpbf16ps: both factors are bf16, and a pair's high half is added before its low half.
#pragma once

#include <type_traits>

#include "lookahead.h"
#include "panels.h"
#include "vector.h"

namespace baton::BATON_TIER {

constexpr int kBlockRows = kLanes == 16 ? 12 : 6;  // their sums, two vectors each, fill the registers

#if defined(__AVX512BF16__)
using Operand = Bf16;

INLINE void store_exactly(Operand* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }
INLINE void store_operands(Operand* to, Floats values) { store_exactly(to, without_tiny(values)); }

// sums[row] += operands[row * stride + 1] * high halves, and then operands[row * stride] * low halves
template <int Rows, int Vectors>
INLINE void add_products(Floats (&sums)[Rows][Vectors], const Words (&pairs)[Vectors], const Operand* operands,
                         int stride) {
    UNROLL for (int row = 0; row < Rows; ++row) {
        const __m512i both = _mm512_set1_epi32(load<int32_t>(operands + row * stride));
        UNROLL for (int v = 0; v < Vectors; ++v)
            sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)pairs[v], (__m512bh)both);
    }
}
#else
using Operand = float;

INLINE void store_exactly(Operand* to, Floats values) { store(to, values); }
INLINE void store_operands(Operand* to, Floats values) { store(to, as_factor(values)); }

template <int Rows, int Vectors>
INLINE void add_products(Floats (&sums)[Rows][Vectors], const Words (&pairs)[Vectors], const Operand* operands,
                         int stride) {
    UNROLL for (int half = 1; half >= 0; --half) {
        Floats terms[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) terms[v] = (Floats)(half ? pairs[v] & 0xFFFF0000 : pairs[v] << 16);
        UNROLL for (int row = 0; row < Rows; ++row) {
            const Floats operand = splat(operands[row * stride + half]);
            UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = add_exact(terms[v], operand, sums[row][v]);
        }
    }
}
#endif

// A block of operands is [chunk][row][input], so one pointer reaches all of its rows at constant offsets.
constexpr int kChunkOperands = kBlockRows * kChunk;

constexpr int64_t block_operands(int64_t inputs) { return ceil_div(inputs, kChunk) * kChunkOperands; }

inline void fill_block_row(Operand* block, int64_t row, const float* values, int64_t inputs) {
    Operand* to = block + row * kChunk;
    for (int64_t start = 0; start < inputs; start += kChunk, to += kChunkOperands)
        UNROLL for (int i = 0; i < kChunk; i += kLanes)
            store_operands(to + i, load_some(values + start + i, inputs - start - i));
}

// Calls work(std::integral_constant<int, rows>), so that a block's loops unroll into registers.
template <int Most = kBlockRows, class Work>
INLINE void with_constant_rows(int64_t rows, const Work& work) {
    if (rows == Most) work(std::integral_constant<int, Most>{});
    else if constexpr (Most > 1) with_constant_rows<Most - 1>(rows, work);
}

// A block of fp32 operands does not stay in the L1 cache beside a panel, and a chunk needs all its lines at once.
INLINE void prefetch_next_operands(const Operand* chunk, int input) {
    if constexpr (std::is_same_v<Operand, float>)
        UNROLL for (int i = 0; i < 4 * kBlockRows; i += 16)
            prefetch_near(chunk + kChunkOperands + input * kBlockRows + i);
}

// A block of rows times a panel of bf16 weights.
struct PairProduct {
    using Input = Operand;
    using Weights = Pair;
    static constexpr int kRows = kBlockRows;

    static int64_t block_size(int64_t inputs) { return block_operands(inputs); }
    static void fill(Input* block, int64_t row, const float* x, int64_t inputs) {
        fill_block_row(block, row, x, inputs);
    }

    template <int Rows>
    static void multiply(float (*products)[kPanel], const Input* block, const Pair* panel, int64_t chunks,
                         Upcoming& upcoming) {
        constexpr int kVectors = kLanes < 16 && Rows <= 2 ? 4 : 2;  // few rows need more sums under way
        Lookahead<kChunk * kPanel * sizeof(Bf16), kPanel / (kVectors * kLanes)> lookahead(upcoming, chunks);
        for (int column = 0; column < kPanel; column += kVectors * kLanes) {
            Floats sums[Rows][kVectors] = {};
            const Pair* weights = panel + column;
            for (const Input* chunk = block; chunk != block + chunks * kChunkOperands; chunk += kChunkOperands) {
                _Pragma("GCC unroll 1") for (int input = 0; input < kChunk; input += 4) {
                    lookahead.advance();
                    prefetch_next_operands(chunk, input);
                    UNROLL for (int pair = 0; pair < 2; ++pair, weights += kPanel) {
                        Words pairs[kVectors];
                        UNROLL for (int v = 0; v < kVectors; ++v) pairs[v] = load<Words>(weights + v * kLanes);
                        add_products(sums, pairs, chunk + input + 2 * pair, kChunk);
                    }
                }
                lookahead.end_chunk();
            }
            UNROLL for (int row = 0; row < Rows; ++row)
                UNROLL for (int v = 0; v < kVectors; ++v) store(&products[row][column + v * kLanes], sums[row][v]);
        }
    }

    // One row times several panels, with the sums of `multiply`.
    static void multiply_abreast(float (&products)[kAbreast][1][kPanel], const Input* block,
                                 const Pair* (&panels)[kAbreast], int64_t chunks) {
        constexpr int kVectors = kPanel / kLanes;
        Floats sums[kAbreast][1][kVectors] = {};
        for (const Input* chunk = block; chunk != block + chunks * kChunkOperands; chunk += kChunkOperands) {
            _Pragma("GCC unroll 2") for (int input = 0; input < kChunk; input += 2) {
                UNROLL for (int side = 0; side < kAbreast; ++side) {
                    Words pairs[kVectors];
                    UNROLL for (int v = 0; v < kVectors; ++v) pairs[v] = load<Words>(panels[side] + v * kLanes);
                    add_products(sums[side], pairs, chunk + input, kChunk);
                    panels[side] += kPanel;
                }
            }
        }
        UNROLL for (int side = 0; side < kAbreast; ++side)
            UNROLL for (int v = 0; v < kVectors; ++v) store(&products[side][0][v * kLanes], sums[side][0][v]);
    }
};

}  // namespace baton::BATON_TIER
