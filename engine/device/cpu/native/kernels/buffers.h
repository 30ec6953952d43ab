// The buffers of engine/device/buffers.py, as arguments.py lays them out.
// Indices come from device memory, so they are checked: a bad one is an error and never a stray write.
#pragma once

#include <cstdint>
#include <cstring>

#include "../runtime/kernel.h"

namespace baton {

using Bf16 = uint16_t;
using Pair = uint32_t;  // two neighbouring terms of a sum, in bf16; the earlier is the low half

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

template <class To, class From>
inline To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// Anything smaller is 0 as a bf16 factor. Then every product and sum of products is a multiple of 2^-124, and none
// is subnormal: bf16 instructions would flush those, and others would not.
constexpr float kLeastFactor = 0x1p-55f;

inline float widen(Bf16 value) { return bit_cast<float>(uint32_t(value) << 16); }

template <class T>
struct Array {
    T* data;  // null if it is optional and absent
    int64_t size;

    T& operator[](int64_t index) const {
        require(uint64_t(index) < uint64_t(size), "an index is out of range");
        return data[index];
    }
};

template <class T>
struct Table {
    T* data;  // likewise
    int64_t rows, columns, stride;

    Array<T> operator[](int64_t row) const {
        require(uint64_t(row) < uint64_t(rows), "a row is out of range");
        return {data + row * stride, columns};
    }
};

using Ints = Array<int32_t>;
using Reals = Array<float>;
using Activations = Table<float>;

// [row][head][number], with any distance between rows and between heads.
struct Heads {
    Activations rows;  // of the first head
    int64_t heads, stride;

    int64_t width() const { return rows.columns; }
    float* at(int64_t row, int64_t head) const { return rows[row].data + head * stride; }
};

struct Count {
    Ints value;

    operator int64_t() const { return value[0]; }
    void set(int64_t count) const { value[0] = int32_t(count); }
};

// A table whose columns are the fields of a struct.
template <class Record>
struct Records {
    Table<int32_t> table;

    Record& operator[](int64_t row) const {
        require(table.columns * 4 == sizeof(Record), "a table has the wrong columns");
        return *reinterpret_cast<Record*>(table[row].data);
    }
};

enum class MaskMode : int32_t { kOff, kSelected, kSupport };

struct IntParams {
    int32_t prompt_length, min_length, top_k, top_logprobs, bias_count, stop_count;
    uint32_t noise_low, noise_high;
    MaskMode mask_mode;
    int32_t probe_count, repetition_start;
};

struct RealParams {
    float temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct Span {
    int32_t row, begin, end, outputs, samples, future, lag, offset, pick;
};

struct Rows {
    Table<int32_t> tokens;
    Records<IntParams> ints;
    Records<RealParams> reals;
    Table<int32_t> bias_ids;
    Table<float> bias_values;
    Table<int32_t> stop_ids, probe_ids;
};

struct Futures {
    Ints lengths, ends, missed;
};

struct Spans {
    Count count;
    Records<Span> table;
    Reals confidence;
};

struct Batch {
    Count token_count;
    Ints token_ids, token_rows, positions;
    Count output_count;
    Ints output_index;
    Table<int32_t> pages;
    int64_t page_size;

    int64_t page_of(int64_t row, int64_t position) const {
        require(position >= 0, "a position is negative");
        return pages[row][position / page_size];
    }
};

struct Samples {
    Ints ids;
    Reals logprobs;
    Table<int32_t> top_ids;
    Table<float> top_logprobs;
};

struct Details {
    Ints starts, words;  // both optional
};

struct Routing {
    Table<int32_t> tokens, slots;
    Ints counts, offsets;
    Table<int32_t> choices;
    Table<float> weights;
};

struct Scoring {
    int64_t sigmoid, groups, kept_groups;
    double scale;
    Reals bias, expert_scales;
};

enum class Curve : int64_t { kSwish, kSigmoid, kSquaredRelu };

struct Activation {
    double slope, cubic, limit, shift;
    Curve curve;
};

struct Attention {
    int64_t heads, kv_heads, head_dim;
    Table<float> rotation;
    Table<Bf16> kv;
    int64_t window, first, stores;
    Reals q_norm, k_norm, v_norm, sinks;
    double eps, scale, soft_cap;  // a scale of 0 is the usual one
};

}  // namespace baton
