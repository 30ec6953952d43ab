// Products with NibbleChunks, whose inputs are rounded to int8 as in bytes.h.
// A chunk's products fit 16 bits, which saves a multiplication where there is no VNNI.
#pragma once

#include "bytes.h"
#include "codes.h"

namespace baton::BATON_TIER {

// The even inputs, which meet the low halves of the weights' bytes, and then the odd ones.
struct NibbleInputs {
    int8_t quads[2][kChunk / 8][4];
    float scale, minus_sum;
};

// Per tier: `add_nibbles` adds four products to each lane, and `nibble_sums` makes floats of a chunk's.
#if defined(__AVX2__) && !defined(__AVX512F__)
INLINE void add_nibbles(Integers& sums, Words weights, Integers inputs) {
    sums = (Integers)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    asm("" : "+x"(sums));  // or GCC regroups the additions, and spills them
}

INLINE Floats nibble_sums(Integers sums) {
    return __builtin_convertvector(pair_products((Words)sums, Words{} + 0x00010001), Floats);
}
#else
INLINE void add_nibbles(Integers& sums, Words weights, Integers inputs) { add_quads(sums, weights, inputs); }
INLINE Floats nibble_sums(Integers sums) { return __builtin_convertvector(sums, Floats); }
#endif

struct NibblePanel {
    using Input = NibbleInputs;
    using Chunk = NibbleChunk;
    static constexpr int kRuns = kChunk / 8;

    static INLINE void fill(Input& to, const float* x, int64_t count) {
        using Both = uint16_t __attribute__((vector_size(kChunk)));
        using Half = uint8_t __attribute__((vector_size(kChunk / 2)));
        Both both;
        const Rounded rounded = round_chunk(reinterpret_cast<int8_t*>(&both), x, count);
        store(to.quads[0], __builtin_convertvector(both, Half));
        store(to.quads[1], __builtin_convertvector(both >> 8, Half));
        to.scale = rounded.scale, to.minus_sum = -sum_of_lanes(rounded.sums);
    }

    template <int Rows, int Vectors, class Advance>
    static INLINE void add_chunk(float (*totals)[kPanel], const Input* inputs, const Chunk& chunk, int column,
                                 const Advance& advance) {
        Integers sums[Rows][Vectors] = {};
        UNROLL for (int quad = 0; quad < kChunk / 8; ++quad) {
            advance();
            UNROLL for (int odd = 0; odd < 2; ++odd) {
                if (Rows > 4) asm("" ::: "memory");  // reading the codes again spares registers
                Words weights[Vectors];
                UNROLL for (int v = 0; v < Vectors; ++v)
                    weights[v] = load<Words>(chunk.words[quad] + column + v * kLanes) >> 4 * odd & 0x0F0F0F0F;
                UNROLL for (int row = 0; row < Rows; ++row)
                    UNROLL for (int v = 0; v < Vectors; ++v)
                        add_nibbles(sums[row][v], weights[v], Integers{} + load<int32_t>(inputs[row].quads[odd][quad]));
            }
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
            asm("" ::: "memory");
            const int first = column + v * kLanes;
            const Floats scale = (Floats)(widened(chunk.scales + first) << 16);
            const Floats zero = __builtin_convertvector((Integers)widened(chunk.zeros + first), Floats);
            UNROLL for (int row = 0; row < Rows; ++row) {
                const Floats sum = add_exact(zero, splat(inputs[row].minus_sum), nibble_sums(sums[row][v]));
                float* total = &totals[row][first];
                store(total, fma(sum * scale, splat(inputs[row].scale), load(total)));
            }
        }
    }

    static void finish(float (*totals)[kPanel], int rows, const Chunk* end) {
        const auto* factors = reinterpret_cast<const float*>(end);
        for (int row = 0; row < rows; ++row)
            UNROLL for (int i = 0; i < kPanel; i += kLanes)
                store(&totals[row][i], load(&totals[row][i]) * load(factors + i));
    }
};

using NibbleProduct = ChunkProduct<NibblePanel>;

}  // namespace baton::BATON_TIER
