// The AVX-512 instructions that the kernels use, lane by lane or as two AVX2 halves, after Intel's pseudocode.
// It is included before each source file. An intrinsic that is missing here does not compile.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>

// After immintrin.h, which would believe them.
#if defined(EMULATED_avx512f)
#define __AVX512F__ 1
#endif
#if defined(EMULATED_avx512bf16)
#define __AVX512BF16__ 1
#endif

namespace emulated {

// The processor's maker and its features beyond AVX2, with a space on each side of each.
inline bool has(const char* word) {
    static const char* const words = std::getenv("EMULATED_CPU");
    for (const char* at = words; (at = std::strstr(at, word)); ++at)
        if (at[-1] == ' ' && at[std::strlen(word)] == ' ') return true;
    return false;
}

}  // namespace emulated

#define __builtin_cpu_is(maker) emulated::has(maker)
#define __builtin_cpu_supports(name) (std::strncmp(name, "avx512", 6) ? __builtin_cpu_supports(name) : emulated::has(name))

#if defined(__AVX512F__)
namespace emulated {
namespace {

// Not inlined, or the unrolled kernels take minutes to compile.
#define INSTRUCTION __attribute__((noinline, unused))

using Dwords = uint32_t __attribute__((vector_size(32)));

// A register, as any of the types that it is passed as.
template <int Bytes>
union Register {
    int8_t i8[Bytes];
    uint8_t u8[Bytes];
    int16_t i16[Bytes / 2];
    uint16_t u16[Bytes / 2];
    uint32_t u32[Bytes / 4];
    uint64_t u64[Bytes / 8];
    __m128i xmm[Bytes / 16];
    __m256i ints[(Bytes + 16) / 32];
    __m256 floats[(Bytes + 16) / 32];
    Dwords dwords[(Bytes + 16) / 32];

    Register() {}

    template <class Vector>
    Register(const Vector& vector) {
        static_assert(sizeof vector == Bytes);
        std::memcpy(this, &vector, Bytes);
    }
};

template <class Vector, int Bytes>
Vector as(const Register<Bytes>& value) {
    static_assert(sizeof(Vector) == Bytes);
    Vector vector;
    std::memcpy(&vector, &value, Bytes);
    return vector;
}

using Zmm = Register<64>;
using Ymm = Register<32>;
using Xmm = Register<16>;

// Sets each lane i of the result's `view`.
#define EACH(Result, view, value)                                                     \
    Result out;                                                                       \
    for (unsigned i = 0; i < sizeof out.view / sizeof out.view[0]; ++i) out.view[i] = value; \
    return out

// As the processor would, with SIGILL.
inline void require(bool is_there) {
    if (!is_there) __builtin_trap();
}

inline void require_vnni() {
    static const bool is_there = has("avx512vnni");
    require(is_there);
}

INSTRUCTION Zmm masked(uint32_t mask, const Zmm& a) { EACH(Zmm, u32, mask >> i & 1 ? a.u32[i] : 0); }
INSTRUCTION Ymm masked_quads(uint32_t mask, const Ymm& a) { EACH(Ymm, u64, mask >> i & 1 ? a.u64[i] : 0); }
INSTRUCTION Zmm vpbroadcastw(uint16_t a) { EACH(Zmm, u16, a); }
INSTRUCTION Zmm vpbroadcastd(uint32_t a) { EACH(Zmm, u32, a); }
INSTRUCTION Zmm vbroadcasti32x4(const Xmm& a) { EACH(Zmm, xmm, a.xmm[0]); }
INSTRUCTION Ymm vextracti64x4(const Zmm& a, int half) { return a.ints[half]; }
INSTRUCTION Xmm vpmovdb(const Zmm& a) { EACH(Xmm, u8, a.u32[i]); }
INSTRUCTION Zmm vpmovzxbd(const Xmm& a) { EACH(Zmm, u32, a.u8[i]); }
INSTRUCTION Zmm vpmovzxwd(const Ymm& a) { EACH(Zmm, u32, a.u16[i]); }
INSTRUCTION Zmm vcvtph2ps(const Ymm& a) { EACH(Zmm, floats, _mm256_cvtph_ps(a.xmm[i])); }
INSTRUCTION Zmm vmaxps(const Zmm& a, const Zmm& b) { EACH(Zmm, floats, _mm256_max_ps(a.floats[i], b.floats[i])); }
INSTRUCTION Zmm vpshufb(const Zmm& a, const Zmm& b) { EACH(Zmm, ints, _mm256_shuffle_epi8(a.ints[i], b.ints[i])); }
INSTRUCTION Zmm vpmaddwd(const Zmm& a, const Zmm& b) { EACH(Zmm, ints, _mm256_madd_epi16(a.ints[i], b.ints[i])); }
INSTRUCTION Zmm vpmaddubsw(const Zmm& a, const Zmm& b) { EACH(Zmm, ints, _mm256_maddubs_epi16(a.ints[i], b.ints[i])); }

template <int Predicate>
INSTRUCTION __mmask16 vcmpps(const Zmm& a, const Zmm& b) {
    const auto half = [&](int i) { return _mm256_movemask_ps(_mm256_cmp_ps(a.floats[i], b.floats[i], Predicate)); };
    return half(0) | half(1) << 8;
}

INSTRUCTION Zmm vfmadd231ps(const Zmm& sum, const Zmm& a, const Zmm& b) {
    EACH(Zmm, floats, _mm256_fmadd_ps(a.floats[i], b.floats[i], sum.floats[i]));
}

// Unsigned bytes times signed bytes. Neither this sum nor the next saturates.
INSTRUCTION Zmm vpdpbusd(const Zmm& sum, const Zmm& a, const Zmm& b) {
    require_vnni();
    const auto term = [&](int byte) { return a.u8[byte] * b.i8[byte]; };
    EACH(Zmm, u32, sum.u32[i] + term(4 * i) + term(4 * i + 1) + term(4 * i + 2) + term(4 * i + 3));
}

INSTRUCTION Zmm vpdpwssd(const Zmm& sum, const Zmm& a, const Zmm& b) {
    require_vnni();
    EACH(Zmm, u32, sum.u32[i] + a.i16[2 * i] * b.i16[2 * i] + a.i16[2 * i + 1] * b.i16[2 * i + 1]);
}

#if defined(__AVX512BF16__)
// A subnormal becomes a zero of its sign, a NaN becomes quiet, and the rest round to nearest even.
inline uint16_t to_bf16(uint32_t bits) {
    if ((bits & 0x7F800000) == 0) return bits >> 16 & 0x8000;
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INSTRUCTION Ymm vcvtneps2bf16(const Zmm& a) { EACH(Ymm, u16, to_bf16(a.u32[i])); }

INSTRUCTION Zmm vcvtne2ps2bf16(const Zmm& high, const Zmm& low) {
    EACH(Zmm, u16, to_bf16(i < 16 ? low.u32[i] : high.u32[i - 16]));
}

// Two fused steps, the odd element's first. Each rounds to nearest even, and takes subnormal inputs and results for
// zero, whatever MXCSR says. One statement, so that the compiler moves nothing across the change of MXCSR.
inline __m256 add_pair(__m256 sum, Dwords a, Dwords b) {
    const uint32_t flushing = 0x9FC0, before = _mm_getcsr();
    asm volatile("ldmxcsr %1; vfmadd231ps %3, %4, %0; vfmadd231ps %5, %6, %0; ldmxcsr %2"
                 : "+&x"(sum)
                 : "m"(flushing), "m"(before), "x"(a & 0xFFFF0000), "x"(b & 0xFFFF0000), "x"(a << 16), "x"(b << 16));
    return sum;
}

INSTRUCTION Zmm vdpbf16ps(const Zmm& sum, const Zmm& a, const Zmm& b) {
    EACH(Zmm, floats, add_pair(sum.floats[i], a.dwords[i], b.dwords[i]));
}
#endif

#undef EACH
#undef INSTRUCTION

}  // namespace
}  // namespace emulated

#define EMULATED(Vector, call) emulated::as<Vector>(emulated::call)

#undef _mm512_cmp_ps_mask
#undef _mm512_maskz_extracti64x4_epi64
#define _mm512_cmp_ps_mask(a, b, predicate) emulated::vcmpps<predicate>(a, b)
#define _mm512_cvtne2ps_pbh(high, low) EMULATED(__m512bh, vcvtne2ps2bf16(high, low))
#define _mm512_cvtneps_pbh(a) EMULATED(__m256bh, vcvtneps2bf16(a))
#define _mm512_dpbf16_ps(sum, a, b) EMULATED(__m512, vdpbf16ps(sum, a, b))
#define _mm512_fmadd_ps(a, b, c) EMULATED(__m512, vfmadd231ps(c, a, b))
#define _mm512_madd_epi16(a, b) EMULATED(__m512i, vpmaddwd(a, b))
#define _mm512_maddubs_epi16(a, b) EMULATED(__m512i, vpmaddubsw(a, b))
#define _mm512_maskz_broadcast_i32x4(mask, a) EMULATED(__m512i, masked(mask, emulated::vbroadcasti32x4(a)))
#define _mm512_maskz_cvtepi32_epi8(mask, a) EMULATED(__m128i, vpmovdb(emulated::masked(mask, a)))
#define _mm512_maskz_cvtepu16_epi32(mask, a) EMULATED(__m512i, masked(mask, emulated::vpmovzxwd(a)))
#define _mm512_maskz_cvtepu8_epi32(mask, a) EMULATED(__m512i, masked(mask, emulated::vpmovzxbd(a)))
#define _mm512_maskz_cvtph_ps(mask, a) EMULATED(__m512, masked(mask, emulated::vcvtph2ps(a)))
#define _mm512_maskz_extracti64x4_epi64(mask, a, half) \
    EMULATED(__m256i, masked_quads(mask, emulated::vextracti64x4(a, half)))
#define _mm512_maskz_max_ps(mask, a, b) EMULATED(__m512, masked(mask, emulated::vmaxps(a, b)))
#define _mm512_set1_epi16(a) EMULATED(__m512i, vpbroadcastw(a))
#define _mm512_set1_epi32(a) EMULATED(__m512i, vpbroadcastd(a))
#define _mm512_shuffle_epi8(a, b) EMULATED(__m512i, vpshufb(a, b))

// What avx512.py makes of a line of assembly.
#define EMULATED_ASM(instruction, sum, a, b) sum = EMULATED(std::decay_t<decltype(sum)>, instruction(sum, a, b))
#endif
