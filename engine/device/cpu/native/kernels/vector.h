// One vector register of the tier being compiled, and arithmetic on it. Every tier gives the same bits: `fma` rounds
// once on each, and a sum that crosses lanes goes through `sum_over`.
#pragma once

#include <algorithm>
#include <limits>

#include "buffers.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace baton::BATON_TIER {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kWidest = 16;  // lanes, of any tier

constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Integers = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Halves = Bf16 __attribute__((vector_size(kLanes * 2)));

// `lanes_at_least` has a bit for each lane where a >= b.
#if defined(__AVX512F__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
#elif defined(__AVX2__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
#else
#if defined(__aarch64__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
// The product is exact in double. An inexact sum moves to its odd neighbour, which then rounds as the exact one would.
// Not inlined, or GCC 12 drops the rounding between one and the next.
__attribute__((noinline)) inline Floats fma(Floats a, Floats b, Floats c) {
    using Doubles = double __attribute__((vector_size(16)));
    using Longs = uint64_t __attribute__((vector_size(16)));
    const auto two = [&](int i) {
        const Doubles product = Doubles{a[i], a[i + 1]} * Doubles{b[i], b[i + 1]}, term{c[i], c[i + 1]};
        const Doubles sum = product + term, added = sum - product;
        const Doubles error = (product - (sum - added)) + (term - added);
        const Longs inexact = (Longs)(error * error > 0) >> 63;
        return (Doubles)(((Longs)sum - (inexact & ((Longs)sum ^ (Longs)error) >> 63)) | inexact);
    };
    const Doubles low = two(0), high = two(2);
    return Floats{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}
#endif
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE uint32_t lanes_at_least(Floats a, Floats b) {
    const Integers bits = (a >= b) & Integers{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}
#endif

// For factors whose product is exact, so that fusing changes nothing.
INLINE Floats add_exact(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) || defined(__aarch64__)
    return fma(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

// A loop's tail runs the same vector code as its body, on padding. `count` may exceed the lanes or be negative.
INLINE Floats load_some(const float* from, int64_t count, float padding = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : padding;
    return load(lanes);
}

template <class Element, class Vector>
INLINE void store_some(Element* to, Vector vector, int64_t count) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, vector);
    Element lanes[kLanes];
    store(lanes, vector);
    for (int lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

INLINE Integers lane_numbers() {
    static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Integers>(kNumbers);
}

// Each lane swapped with the one `distance` away, which is a power of two.
INLINE Floats exchanged(Floats vector, int distance) {
#if defined(__clang__)
    Floats result;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) result[lane] = vector[lane ^ distance];
    return result;
#else
    return __builtin_shuffle(vector, lane_numbers() ^ distance);
#endif
}

INLINE float sum_of_lanes(Floats vector) {
    UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) vector += exchanged(vector, distance);
    return vector[0];
}

// The sum that a vector of kWidest lanes would take. add(i, sum) adds the numbers from i on, which may lie past `end`.
template <class Add>
INLINE float sum_over(int64_t begin, int64_t end, const Add& add) {
    Floats sums[kWidest / kLanes] = {};
    for (int64_t i = begin; i < end; i += kWidest)
        UNROLL for (int part = 0; part < kWidest / kLanes; ++part) sums[part] = add(i + part * kLanes, sums[part]);
    UNROLL for (int parts = kWidest / kLanes / 2; parts > 0; parts /= 2)
        UNROLL for (int part = 0; part < parts; ++part) sums[part] += sums[part + parts];
    return sum_of_lanes(sums[0]);
}

// Magnitudes are compared by their bits, so that a NaN wins.
INLINE Integers larger_magnitudes(Integers largest, Floats values) {
    const Integers bits = (Integers)values & 0x7FFFFFFF;
    return largest > bits ? largest : bits;
}

INLINE float largest_of_lanes(Integers magnitudes) {
    UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2)
        magnitudes = larger_magnitudes(magnitudes, exchanged((Floats)magnitudes, distance));
    return bit_cast<float>(int32_t(magnitudes[0]));
}

INLINE float max_of_lanes(Floats vector) {
    UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2)
        vector = max(vector, exchanged(vector, distance));
    return vector[0];
}

// The nearest bf16, and ties to even. It may lose a NaN.
INLINE Floats nearest_bf16(Floats vector) {
    const Words bits = (Words)vector;
    return (Floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

INLINE Floats without_tiny(Floats vector) {
    return (Floats)((Words)vector & 0x7FFFFFFF) < kLeastFactor ? Floats{} : vector;
}

// What a number is as a factor of a bf16 product.
INLINE Floats as_factor(Floats vector) {
    return vector == vector ? nearest_bf16(without_tiny(vector)) : (Floats)(Words{} + 0x7FC00000);
}

INLINE Halves narrow(Floats vector) { return __builtin_convertvector((Words)as_factor(vector) >> 16, Halves); }

// The only exponential. For x <= 88; gives 0 below `least` and keeps NaN.
INLINE Floats exp(Floats x, float least = -87) {
    constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a whole, biased exponent in the low bits
    const Floats biased = fma(x, splat(1.44269504f), splat(kRounder));
    const Floats twos = biased - kRounder;
    const Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));  // ln 2 in two parts
    Floats series = splat(1.f / 720);
    constexpr float kTerms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (int i = 0; i < 6; ++i) series = fma(series, rest, splat(kTerms[i]));
    return x < least ? Floats{} : series * (Floats)((Words)biased << 23);
}

}  // namespace baton::BATON_TIER
