// Loops that reach a machine's limits, for limits.py. Each returns how many bytes or operations it went through.
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#if defined(__x86_64__)
#include <immintrin.h>
#define IN_REGISTER(value) __asm__ volatile("" : "+v"(value))
#else
#include <arm_neon.h>
#define IN_REGISTER(value) __asm__ volatile("" : "+w"(value))
#endif

typedef float Floats __attribute__((vector_size(BYTES)));
typedef long long Words __attribute__((vector_size(BYTES), aligned(8)));

// One run of addresses does not keep enough loads in flight on every CPU, so the caller tries several shapes.
double read_memory(const char* data, size_t size, size_t runs, size_t ahead) {
    const size_t stride = size / runs / 4096 * 4096 - 320;  // not a multiple of a page, or the runs share cache sets
    Words sum = {0};
    for (size_t at = 0; at < stride; at += 64)
        for (size_t run = 0; run < runs; run++) {
            const char* line = data + run * stride + at;
            if (ahead) __builtin_prefetch(line + ahead, 0, 2);
            for (int part = 0; part < 64; part += BYTES) sum ^= *(const Words*)(line + part);
        }
    IN_REGISTER(sum);
    return (double)stride * runs;
}

// Enough independent sums to hide an instruction's latency, and few enough to stay in registers.
#define TWELVE(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define DECLARE(n) Sum sum##n = {0}; IN_REGISTER(sum##n);
#define ADVANCE(n) sum##n = STEP(sum##n); IN_REGISTER(sum##n);
#define PEAK(name, Type, operations)                          \
    double name(long rounds) {                                \
        typedef Type Sum;                                     \
        Sum a = {1}, b = {1};                                 \
        IN_REGISTER(a);                                       \
        IN_REGISTER(b);                                       \
        TWELVE(DECLARE)                                       \
        for (long i = 0; i < rounds; i++) { TWELVE(ADVANCE) } \
        return 12.0 * rounds * (operations);                  \
    }

#define STEP(sum) (sum + a * sum)
PEAK(fp32, Floats, BYTES / 2)
#undef STEP

#if defined(__AVX512BF16__)
#define STEP(sum) _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b)
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define STEP(sum) vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b)
#endif
#ifdef STEP
PEAK(bf16, Floats, BYTES)
#undef STEP
#endif

#if defined(__AVX512VNNI__)
#define STEP(sum) (Integers) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#elif defined(__AVXVNNI__)
#define STEP(sum) (Integers) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
// Without a dot product, bytes multiply into 16 bits and a second multiplication widens those. The sum is an input of
// the first only so that the compiler cannot move it out of the loop.
#elif defined(__AVX512BW__)
#define STEP(sum) (sum + (Integers)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)sum, (__m512i)a), (__m512i)b))
#elif defined(__AVX2__) && BYTES == 32
#define STEP(sum) (sum + (Integers)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)sum, (__m256i)a), (__m256i)b))
#elif defined(__ARM_FEATURE_DOTPROD)
#define STEP(sum) vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b)
#endif
#ifdef STEP
typedef int32_t Integers __attribute__((vector_size(BYTES)));
PEAK(int8, Integers, 2 * BYTES)
#endif
