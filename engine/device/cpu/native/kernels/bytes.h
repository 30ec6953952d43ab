// Products with int8 weights. Each chunk of a row of inputs is rounded to int8 under a scale of its own.
// A chunk's sum is an exact integer, and a lane adds its scaled chunks in input order.
#pragma once

#include "product.h"

namespace baton::BATON_TIER {

struct ByteInputs {
    int8_t quads[kChunk / 4][4];
    float scale;
    int32_t start;  // of a sum of products with them
};

// The start takes back the weights' 128, and makes the sum's bits those of the float kIntegerRounder + sum.
INLINE int32_t start_of_sum(Floats inputs) { return bit_cast<int32_t>(kIntegerRounder - 128 * sum_of_lanes(inputs)); }

// Such a sum times `scales`, rounded once. On the portable tier, that is sooner done without a fused multiply-add.
INLINE Floats scaled(Integers sums, Floats scales) {
    if (kLanes == 4) return ((Floats)sums - kIntegerRounder) * scales;
    return fma((Floats)sums, scales, scales * -kIntegerRounder);
}

// Adds four products to each lane. Weights are unsigned, and `round_chunk` keeps two products within 16 bits.
INLINE void add_quads(Integers& sums, Words weights, Integers inputs) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));  // so that the tier builds without VNNI
#elif defined(__AVX2__)
    sums += (Integers)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs), _mm256_set1_epi16(1));
    asm("" : "+x"(sums));  // or GCC regroups the additions, and spills them
#else
    const Shorts low = (Shorts)((Words)inputs << 8) >> 8, high = (Shorts)inputs >> 8;
    const Words pairs = (Words)((Shorts)(weights & 0x00FF00FF) * low + (Shorts)(weights >> 8 & 0x00FF00FF) * high);
    sums += ((Integers)(pairs << 16) >> 16) + ((Integers)pairs >> 16);
#endif
}

// Of the numbers, and of the sums of their pairs. They are compared as integers, so that a NaN wins.
template <int Vectors>
INLINE float largest_magnitude(const Floats (&values)[Vectors]) {
    Integers bits{};
    UNROLL for (const Floats& each : values)
        bits = larger_magnitudes(larger_magnitudes(bits, each), each + exchanged(each, 1));
    return largest_of_lanes(bits);
}

INLINE void store_low_bytes(int8_t* to, const Integers (&whole)[kChunk / kLanes]) {
#if defined(__AVX512F__)  // GCC would move them one by one
    UNROLL for (int v = 0; v < 2; ++v) store(to + v * kLanes, _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)whole[v]));
#elif defined(__AVX2__)
    const auto low = [&](int v) { return (__m256i)(whole[v] & 255); };
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
    store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    UNROLL for (int v = 0; v < kChunk / kLanes; ++v) store(to + v * kLanes, __builtin_convertvector(whole[v], Bytes));
#endif
}

struct Rounded {
    float scale;
    Floats sums;  // of the integers, which is exact in any order
};

// Writes a chunk of int8 numbers. No pair adds up to more than 128, which spares AVX2 a third of its work.
INLINE Rounded round_chunk(int8_t* to, const float* x, int64_t count) {
    Floats values[kChunk / kLanes], total{};
    Integers whole[kChunk / kLanes];
    UNROLL for (int v = 0; v < kChunk / kLanes; ++v) values[v] = load_some(x + v * kLanes, count - v * kLanes);
    const float largest = largest_magnitude(values), factor = factor_to(127, largest);
    UNROLL for (int v = 0; v < kChunk / kLanes; ++v) {
        const Floats rounded = values[v] * factor + kIntegerRounder;
        whole[v] = (Integers)rounded, total += rounded - kIntegerRounder;
    }
    store_low_bytes(to, whole);
    return {largest * (1.f / 127), total};
}

struct BytePanel {
    using Input = ByteInputs;
    using Chunk = ByteChunk;
    static constexpr int kRuns = kChunk / 4;  // how often a chunk calls `advance`

    static INLINE void fill(Input& to, const float* x, int64_t count) {
        const Rounded rounded = round_chunk(to.quads[0], x, count);
        to.scale = rounded.scale, to.start = start_of_sum(rounded.sums);
    }

    template <int Rows, int Vectors, class Advance>
    static INLINE void add_chunk(float (*totals)[kPanel], const Input* inputs, const Chunk& chunk, int column,
                                 const Advance& advance) {
        Integers sums[Rows][Vectors];
        UNROLL for (int row = 0; row < Rows; ++row)
            UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = Integers{} + inputs[row].start;
        UNROLL for (int quad = 0; quad < kChunk / 4; ++quad) {
            advance();
            UNROLL for (int row = 0; row < Rows; ++row)
                UNROLL for (int v = 0; v < Vectors; ++v)
                    add_quads(sums[row][v], load<Words>(chunk.quads[quad][column] + 4 * v * kLanes),
                              Integers{} + load<int32_t>(inputs[row].quads[quad]));
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
            asm("" ::: "memory");  // the totals stay in memory, since the sums need every register
            const int first = column + v * kLanes;
            const Words both = load<Words>(chunk.scales[first % (kPanel / 2)]);
            const Floats scales = (Floats)(both << (first < kPanel / 2 ? 16 : 0) & 0xFFFF0000);
            UNROLL for (int row = 0; row < Rows; ++row) {
                float* total = &totals[row][first];
                store(total, fma(scaled(sums[row][v], scales), splat(inputs[row].scale), load(total)));
            }
        }
    }

    static void finish(float (*)[kPanel], int, const Chunk*) {}
};

// A block of rows, as [chunk][row], times such a panel.
template <class Panel>
struct ChunkProduct {
    using Input = typename Panel::Input;
    using Weights = typename Panel::Chunk;
    static constexpr int kRows = kBlockRows;

    static int64_t block_size(int64_t inputs) { return ceil_div(inputs, kChunk) * kRows; }

    static void fill(Input* block, int64_t row, const float* x, int64_t inputs) {
        for (int64_t start = 0; start < inputs; start += kChunk, block += kRows)
            Panel::fill(block[row], x + start, inputs - start);
    }

    template <int Rows>
    static void multiply(float (*products)[kPanel], const Input* block, const Weights* panel, int64_t chunks,
                         Upcoming& upcoming) {
        constexpr int kVectors = kLanes < 16 && Rows <= 2 ? 4 : 2;
        Lookahead<sizeof(Weights), kPanel / (kVectors * kLanes), Panel::kRuns> lookahead(upcoming, chunks);
        std::memset(products, 0, Rows * sizeof *products);
        for (int column = 0; column < kPanel; column += kVectors * kLanes)
            for (int64_t chunk = 0; chunk < chunks; ++chunk, lookahead.end_chunk())
                Panel::template add_chunk<Rows, kVectors>(products, block + chunk * kRows, panel[chunk], column,
                                                          [&] { lookahead.advance(); });
        Panel::finish(products, Rows, panel + chunks);
    }

    // One row times several panels, with the same sums.
    static void multiply_abreast(float (&products)[kAbreast][1][kPanel], const Input* block,
                                 const Weights* (&panels)[kAbreast], int64_t chunks) {
        std::memset(products, 0, sizeof products);
        for (int64_t chunk = 0; chunk < chunks; ++chunk, block += kRows)
            for (int side = 0; side < kAbreast; ++side)
                Panel::template add_chunk<1, kPanel / kLanes>(products[side], block, panels[side][chunk], 0, [] {});
        for (int side = 0; side < kAbreast; ++side) Panel::finish(products[side], 1, panels[side] + chunks);
    }
};

using ByteProduct = ChunkProduct<BytePanel>;

}  // namespace baton::BATON_TIER
