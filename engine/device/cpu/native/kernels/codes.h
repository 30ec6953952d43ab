// Products with matrices in the formats of engine/formats.py.
//
// With integer and fp4 codes, each group of a row of inputs is rounded to int16 under a scale of its own, so a group's
// sum is an exact integer. With fp8, inputs are rounded to bf16, so each product is exact and fusing changes nothing.
// A lane is one output. It scales each group's sum, and adds them in input order.
#pragma once

#include "product.h"

namespace baton::BATON_TIER {

// A term is two neighbouring int16 numbers, or one float. A step is four terms: 8 inputs, or 4 with fp8.
constexpr int kTerms = 4;
constexpr int kStrip = 128;  // inputs; no group is longer
constexpr int kStepWords = kBlockRows * kTerms;
constexpr int kFp4Zero = 12;  // fp4 is taken as the integers 2 * value + this

using Bytes = int8_t __attribute__((vector_size(kLanes * 4)));

// Per tier. `fp8_floats` takes the low or high byte of 2 * kLanes pairs of codes, and gives 2^-8 of their values.
// On x86 that is a float16, whose subnormals cost no time: the signed code times 128, less the copy of its sign.
#if defined(__AVX512F__)
INLINE Words widened(const uint8_t* from) { return (Words)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from)); }
INLINE Words widened(const Bf16* from) { return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from)); }
INLINE Integers pair_products(Words a, Words b) { return (Integers)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

INLINE Words looked_up(__m128i table, Words codes) {
    return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, table), (__m512i)codes);
}

INLINE void fp8_floats(Words* to, Words pairs, bool high) {
    const __m512i shifted = _mm512_maddubs_epi16(_mm512_set1_epi16(high ? -0x8000 : 0x80), (__m512i)pairs);
    const __m512i halves = (__m512i)((Words)shifted & 0xBF80BF80);
    to[0] = (Words)_mm512_maskz_cvtph_ps(0xFFFF, _mm512_maskz_extracti64x4_epi64(0xF, halves, 0));
    to[1] = (Words)_mm512_maskz_cvtph_ps(0xFFFF, _mm512_maskz_extracti64x4_epi64(0xF, halves, 1));
}
#elif defined(__AVX2__)
INLINE Words widened(const uint8_t* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Words widened(const Bf16* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
INLINE Integers pair_products(Words a, Words b) { return (Integers)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE Words looked_up(__m128i table, Words codes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)codes);
}

INLINE void fp8_floats(Words* to, Words pairs, bool high) {
    const __m256i shifted = _mm256_maddubs_epi16(_mm256_set1_epi16(high ? -0x8000 : 0x80), (__m256i)pairs);
    alignas(32) __m128i halves[2];
    store(halves, (Words)shifted & 0xBF80BF80);
    // Through memory, since taking a register's upper half competes with the conversions.
    UNROLL for (int half = 0; half < 2; ++half) asm("vcvtph2ps %1, %0" : "=x"(to[half]) : "m"(halves[half]));
}
#else
template <class Narrow>
INLINE Words widened(const Narrow* from) {
    return Words{from[0], from[1], from[2], from[3]};
}

INLINE Integers pair_products(Words a, Words b) {
    return ((Integers)(a << 16) >> 16) * ((Integers)(b << 16) >> 16) + ((Integers)a >> 16) * ((Integers)b >> 16);
}

INLINE void fp8_floats(Words* to, Words pairs, bool high) {
    UNROLL for (int half = 0; half < 2; ++half) {
        const Halves some = load<Halves>(reinterpret_cast<const Bf16*>(&pairs) + half * kLanes);
        const Integers top = (Integers)(__builtin_convertvector(some, Words) << (high ? 16 : 24));
        to[half] = (Words)((Floats)((Words)(top >> 4) & 0x87F00000) * 0x1p112f);
    }
}
#endif

// Of a code in each byte.
INLINE Words fp4_integers(Words codes) {
#if defined(__AVX2__)
    return looked_up(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), codes);
#else
    const Bytes index = (Bytes)codes & 7, size = index + ((index - 4) & (index > 4)) + (2 & (index == 7));
    return (Words)(kFp4Zero + ((Bytes)codes > 7 ? -size : size));
#endif
}

template <int Rows>
INLINE void add_term(Floats& sum, Words weights, Words inputs) {
#if defined(__AVX2__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));  // or GCC moves sums about, and spills them
#else
    sum = add_exact((Floats)weights, (Floats)inputs, sum);
#endif
}

template <int Rows>
INLINE void add_term(Integers& sum, Words weights, Words inputs) {
#if defined(__AVX512F__)
    if constexpr (Rows > 2) {  // fewer sums would wait for its latency
        asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
        return;
    }
#endif
    sum += pair_products(weights, inputs);
#if defined(__AVX2__)
    asm("" : "+v"(sum));  // or GCC regroups the additions, and spills them
#endif
}

// Reads a step of a panel's codes, as panels.py lays it out. Integer term j holds inputs j and j + 4.
template <Codes Kind>
struct Coded {
    using Sum = std::conditional_t<Kind == Codes::kFp8, Floats, Integers>;
    static constexpr int kStepInputs = Kind == Codes::kFp8 ? 4 : 8;
    static constexpr int kStepBytes = Kind == Codes::kInt8 ? 8 * kPanel : 4 * kPanel;

    template <int Vectors>
    static INLINE void read(Words (&terms)[Vectors], const char* step, int column, int j) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
            const int first = column + v * kLanes;
            if constexpr (Kind == Codes::kInt4) {
                const Words codes = load<Words>(step + 4 * first);
                terms[v] = codes >> 4 * j & 0x000F000F;
            } else if constexpr (Kind == Codes::kFp4) {
                const Shorts both = (Shorts)fp4_integers(load<Words>(step + 4 * first) >> j % 2 * 4 & 0x0F0F0F0F);
                terms[v] = (Words)(j < 2 ? both & 0xFF : both >> 8);
            } else if constexpr (Kind == Codes::kInt8) {
                terms[v] = load<Words>(step + 4 * (j / 2 * kPanel + first)) >> j % 2 * 8 & 0x00FF00FF;
            } else if (v % 2 == 0) {
                fp8_floats(terms + v, load<Words>(step + 2 * (j / 2 * kPanel + first)), j % 2);
            }
        }
    }
};

// The same for terms that have been read once, for many rows.
template <class SumType>
struct Decoded {
    using Sum = SumType;
    static constexpr int kStepBytes = kTerms * kPanel * 4;

    template <int Vectors>
    static INLINE void read(Words (&terms)[Vectors], const char* step, int column, int j) {
        UNROLL for (int v = 0; v < Vectors; ++v) terms[v] = load<Words>(step + 4 * (j * kPanel + column + v * kLanes));
    }
};

// What a block knows of one group of one row's inputs.
struct GroupInputs {
    float scale;
    uint32_t sum;
};

// Asks for the next panel evenly over `moves` steps. With several `runs`, each move takes a line from each.
struct Fetcher {
    const char* at;
    int64_t stride, gap;

    Fetcher(Upcoming upcoming, int64_t bytes, int64_t moves, int runs = 1)
        : at(upcoming.next),
          stride(upcoming.passes ? ceil_div(bytes, moves * runs) : 0),
          gap(runs > 1 ? stride * moves : 64) {}

    template <int Lines>
    INLINE void advance() {
        UNROLL for (int line = 0; line < Lines; ++line) prefetch(at + gap * line);
        at += stride;
    }
};

// A block of rows is [step][row][term], and then [group][row] of GroupInputs.
struct CodeProduct {
    using Input = uint32_t;
    using Totals = float[kBlockRows][kPanel];
    static constexpr int kRows = kBlockRows;

    static int64_t block_size(const Matrix& weight) {
        return round_up(steps(weight.format) * kStepWords + weight.format.groups * kRows * 2, 16);
    }

    static void fill(Input* block, int64_t row, const float* x, const Matrix& weight) {
        const Format& format = weight.format;
        auto* known = reinterpret_cast<GroupInputs*>(block + steps(format) * kStepWords) + row;
        const int32_t* order = weight.order();
        Input* to = block + row * kTerms;
        for (int64_t start = 0; start < weight.inputs; start += format.group, known += kRows) {
            const int64_t count = std::min(format.group, weight.inputs - start);
            const float* values = x + start;
            float copy[kStrip];
            if (order != nullptr || count < format.group) {
                for (int64_t i = 0; i < format.group; ++i)
                    copy[i] = i >= count ? 0 : order != nullptr ? x[order[start + i]] : values[i];
                values = copy;
            }
            if (format.codes == Codes::kFp8) fill_floats(to, values, format.group);
            else *known = fill_integers(to, values, format.group);
        }
    }

    // `rows` in all, `block_rows` in each block but the last.
    static void multiply(Totals* totals, const Input* blocks, int64_t rows, int64_t block_rows, const Matrix& weight,
                         int64_t index, Upcoming upcoming) {
        const CodePanel panel = weight.code_panel(index);
        const int64_t count = ceil_div(rows, block_rows);
        std::memset(totals, 0, count > 1 ? count * sizeof(Totals) : rows * sizeof(totals[0][0]));
        with_codes(weight.format.codes, [&](auto kind) {
            using Source = Coded<kind()>;
            if (rows > kFewRows)
                return multiply_many<Source>(totals, blocks, rows, block_rows, weight, panel, upcoming);
            with_constant_rows<kFewRows>(rows, [&](auto few) {
                multiply_few<Source, few()>(*totals, blocks, weight.format, panel, upcoming);
            });
        });
        const float unit = weight.format.codes == Codes::kFp8 ? 256 : weight.format.codes == Codes::kFp4 ? 0.5f : 1;
        for (int column = 0; column < kPanel; column += kLanes) {
            const Floats factors = load(panel.factors + column) * unit;
            for (int64_t block = 0; block < count; ++block)
                for (int64_t row = 0; row < std::min(block_rows, rows - block * block_rows); ++row)
                    store(&totals[block][row][column], load(&totals[block][row][column]) * factors);
        }
    }

private:
    using Step = uint32_t __attribute__((vector_size(kTerms * 4)));
    static constexpr int kFewRows = 4;  // they read the codes themselves

    static int64_t steps(const Format& format) {
        return format.groups * format.group >> (format.codes == Codes::kFp8 ? 2 : 3);
    }

    template <class Work>
    static INLINE void with_codes(Codes codes, const Work& work) {
        if (codes == Codes::kInt4) work(std::integral_constant<Codes, Codes::kInt4>{});
        else if (codes == Codes::kInt8) work(std::integral_constant<Codes, Codes::kInt8>{});
        else if (codes == Codes::kFp4) work(std::integral_constant<Codes, Codes::kFp4>{});
        else work(std::integral_constant<Codes, Codes::kFp8>{});
    }

    static INLINE void fill_floats(Input*& to, const float* values, int64_t count) {
        for (int64_t i = 0; i < count; i += kLanes) {
            uint32_t rounded[kLanes];
            store(rounded, as_factor(load(values + i)));
            UNROLL for (int at = 0; at < kLanes; at += kTerms, to += kStepWords) store(to, load<Step>(rounded + at));
        }
    }

    static INLINE GroupInputs fill_integers(Input*& to, const float* values, int64_t count) {
        Integers sizes{};
        for (int64_t i = 0; i < count; i += kLanes) sizes = larger_magnitudes(sizes, load(values + i));
        const float largest = largest_of_lanes(sizes), factor = factor_to(32767, largest);
        Step sum{};
        for (int64_t i = 0; i < count; i += 16) {
            uint32_t whole[16];
            UNROLL for (int at = 0; at < 16; at += kLanes)
                store(whole + at, load(values + i + at) * factor + kIntegerRounder);
            UNROLL for (int at = 0; at < 16; at += 8, to += kStepWords) {
                const Step low = load<Step>(whole + at), high = load<Step>(whole + at + kTerms);
                store(to, (low & 0xFFFF) | high << 16);
                sum += low + high;
            }
        }
        const uint32_t rounders = uint32_t(count) * bit_cast<uint32_t>(kIntegerRounder);
        const uint32_t total = sum[0] + sum[1] + sum[2] + sum[3] - rounders;
        return {largest * (1.f / 32767) + (largest - largest), total};  // an infinity becomes NaN too
    }

    template <class Source>
    static INLINE Floats scales_of(const Format& format, const CodePanel& panel, int64_t at) {
        if (std::is_same_v<Source, Coded<Codes::kFp4>> && format.scale_bytes == 1) {
            // E4M3 with no sign. Each code is read as a normal number, and the lesser value corrects the subnormals.
            const Words bits = (widened(static_cast<const uint8_t*>(panel.scales) + at) << 20) + (120 << 23);
            const Floats normal = (Floats)bits, subnormal = add_exact(normal, splat(2), splat(-0x1p-6f));
            return subnormal < normal ? subnormal : normal;
        }
        if (format.scale_bytes == 4) return load(static_cast<const float*>(panel.scales) + at);
        return (Floats)(widened(static_cast<const Bf16*>(panel.scales) + at) << 16);
    }

    static INLINE Words zeros_of(const Format& format, const CodePanel& panel, int64_t at) {
        if (format.zeros) return widened(panel.zeros + at);
        return Words{} + (format.codes == Codes::kInt4 ? 8u : format.codes == Codes::kInt8 ? 128u : kFp4Zero);
    }

    template <class Source, int Lines, class Sum, int Rows, int Vectors>
    static INLINE void add_steps(Sum (&sums)[Rows][Vectors], const char*& weights, int column, const Input*& inputs,
                                 int64_t steps, Fetcher& fetcher) {
        const Input* end = inputs + steps * kStepWords;
        _Pragma("GCC unroll 1") do {
            fetcher.advance<Lines>();
            UNROLL for (int turn = 0; turn < kTerms; ++turn) {
                const int j = std::is_same_v<Sum, Floats> ? turn ^ 1 : turn;  // as bf16 dot products take a pair
                Words terms[Vectors];
                Source::read(terms, weights, column, j);
                UNROLL for (int row = 0; row < Rows; ++row)
                    UNROLL for (int v = 0; v < Vectors; ++v)
                        add_term<Rows>(sums[row][v], terms[v], Words{} + inputs[row * kTerms + j]);
            }
            weights += Source::kStepBytes, inputs += kStepWords;
        } while (inputs != end);
    }

    static INLINE void add_group(float* total, Floats sum, Floats scales, const GroupInputs&) {
        store(total, fma(sum, scales, load(total)));
    }

    static INLINE void add_group(float* total, Integers sum, Floats scales, const GroupInputs& inputs) {
        store(total, fma(__builtin_convertvector(sum, Floats) * scales, splat(inputs.scale), load(total)));
    }

    template <class Source, int Rows>
    __attribute__((noinline)) static void multiply_few(Totals& totals, const Input* block, const Format format,
                                                       const CodePanel panel, Upcoming upcoming) {
        using Sum = typename Source::Sum;
        constexpr bool kIsFloat = std::is_same_v<Sum, Floats>;
        constexpr int kVectors = kLanes < 16 && Rows <= 1 + kIsFloat ? 4 : 2, kPasses = kPanel / (kVectors * kLanes);
        constexpr int kLines = ceil_div(Source::kStepBytes * 5 / 4, 64 * kPasses);
        Fetcher fetcher(upcoming, format.panel_bytes, steps(format) * kPasses, kLines);
        for (int column = 0; column < kPanel; column += kVectors * kLanes) {
            const char* weights = panel.codes;
            const Input* inputs = block;
            const auto* known = reinterpret_cast<const GroupInputs*>(block + steps(format) * kStepWords);
            for (int64_t group = 0; group < format.groups; ++group, known += kRows) {
                Sum sums[Rows][kVectors] = {};
                add_steps<Source, kLines>(sums, weights, column, inputs, format.group / Source::kStepInputs, fetcher);
                UNROLL for (int v = 0; v < kVectors; ++v) {
                    const int64_t first = column + v * kLanes, at = group * kPanel + first;
                    const Floats scales = scales_of<Source>(format, panel, at);
                    UNROLL for (int row = 0; row < Rows; ++row) {
                        if constexpr (!kIsFloat)
                            sums[row][v] -= (Integers)(zeros_of(format, panel, at) * known[row].sum);
                        add_group(&totals[row][first], sums[row][v], scales, known[row]);
                    }
                }
            }
        }
    }

    // Some groups of a panel, without their zero points. It stays in the L1 cache while the blocks pass.
    struct Strip {
        alignas(64) uint32_t terms[kStrip][kPanel];
        float scales[kStrip / 16][kPanel];
        int64_t groups, group_steps;
    };

    template <class Source>
    static INLINE void decode(Strip& strip, const Format& format, const CodePanel& panel, int64_t first) {
        const char* weights = panel.codes + first * strip.group_steps * Source::kStepBytes;
        for (int64_t group = 0; group < strip.groups; ++group) {
            for (int column = 0; column < kPanel; column += 2 * kLanes) {
                Words zeros[2];
                UNROLL for (int v = 0; v < 2; ++v) {
                    const int64_t at = (first + group) * kPanel + column + v * kLanes;
                    store(&strip.scales[group][column + v * kLanes], scales_of<Source>(format, panel, at));
                    zeros[v] = zeros_of(format, panel, at), zeros[v] |= zeros[v] << 16;
                }
                for (int64_t step = group * strip.group_steps; step < (group + 1) * strip.group_steps; ++step) {
                    alignas(64) Words terms[kTerms][2];
                    UNROLL for (int j = 0; j < kTerms; ++j)
                        Source::read(terms[j], weights + step * Source::kStepBytes, column, j);
                    UNROLL for (int j = 0; j < kTerms; ++j)
                        UNROLL for (int v = 0; v < 2; ++v) {
                            if constexpr (std::is_same_v<typename Source::Sum, Integers>)
                                terms[j][v] = (Words)((Shorts)terms[j][v] - (Shorts)zeros[v]);
                            store(&strip.terms[step * kTerms + j][column + v * kLanes], terms[j][v]);
                        }
                }
            }
        }
    }

    template <class Sum, int Rows>
    __attribute__((noinline)) static void add_strip(Totals& totals, const Strip& strip, const Input* block,
                                                    const GroupInputs* first_known, Fetcher& shared) {
        Fetcher fetcher = shared;
        const int64_t groups = strip.groups, group_steps = strip.group_steps;
        for (int column = 0; column < kPanel; column += 2 * kLanes) {
            const char* weights = reinterpret_cast<const char*>(strip.terms);
            const Input* inputs = block;
            const GroupInputs* known = first_known;
            for (int64_t group = 0; group < groups; ++group, known += kRows) {
                Sum sums[Rows][2] = {};
                add_steps<Decoded<Sum>, 2>(sums, weights, column, inputs, group_steps, fetcher);
                asm("" ::: "memory");  // the totals stay in memory, since the sums need every register
                UNROLL for (int v = 0; v < 2; ++v) {
                    const Floats scales = load(&strip.scales[group][column + v * kLanes]);
                    UNROLL for (int row = 0; row < Rows; ++row)
                        add_group(&totals[row][column + v * kLanes], sums[row][v], scales, known[row]);
                }
            }
        }
        shared = fetcher;
    }

    template <class Source>
    __attribute__((noinline)) static void multiply_many(Totals* totals, const Input* blocks, int64_t rows,
                                                        int64_t block_rows, const Matrix& weight,
                                                        const CodePanel panel, Upcoming upcoming) {
        const Format format = weight.format;
        const int64_t count = ceil_div(rows, block_rows), size = block_size(weight), most = kStrip / format.group;
        Fetcher fetcher(upcoming, format.panel_bytes, steps(format) * count * (kPanel / (2 * kLanes)));
        Strip strip;
        strip.group_steps = format.group / Source::kStepInputs;
        for (int64_t first = 0; first < format.groups; first += most) {
            strip.groups = std::min(most, format.groups - first);
            decode<Source>(strip, format, panel, first);
            for (int64_t block = 0; block < count; ++block) {
                const Input* inputs = blocks + block * size;
                const auto* known = reinterpret_cast<const GroupInputs*>(inputs + steps(format) * kStepWords);
                with_constant_rows(std::min(block_rows, rows - block * block_rows), [&](auto some) {
                    add_strip<typename Source::Sum, some()>(totals[block], strip,
                                                            inputs + first * strip.group_steps * kStepWords,
                                                            known + first * kRows, fetcher);
                });
            }
        }
    }
};

}  // namespace baton::BATON_TIER
