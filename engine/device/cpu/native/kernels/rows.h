// Kernels that look at each row once.
#pragma once

#include <cmath>

#include "../runtime/pool.h"
#include "activation.h"
#include "panels.h"

namespace baton::BATON_TIER {

struct Embed {
    Activations out;
    Matrix table;
    Batch batch;
};

inline void embed(const Embed& args, const Context& context) {
    const int64_t width = args.table.inputs;
    // A token's vector is a column of a panel, with a cache miss for every pair: worth more threads sooner.
    context.pool.for_rows(args.batch.token_count, width * 8, [&](int64_t token) {
        const int64_t id = args.batch.token_ids[token];
        require(id >= 0 && id < args.table.outputs, "a token id is out of range");
        unpack_row(args.out[token].data, args.table, id);
    });
}

INLINE float sum_of_squares(const float* x, int64_t width) {
    return sum_over(0, width, [=](int64_t i, Floats sums) {
        const Floats value = load_some(x + i, width - i);
        return fma(value, value, sums);
    });
}

inline void normalise(float* out, const float* x, const float* weight, int64_t width, float eps, bool add = false) {
    const float scale = 1 / std::sqrt(sum_of_squares(x, width) / float(width) + eps);
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats value = load_some(x + i, width - i) * scale * load_some(weight + i, width - i);
        store_some(out + i, add ? load_some(out + i, width - i) + value : value, width - i);
    }
}

struct RmsNorm {
    Activations out, x;
    Reals weight;
    double eps;
    Count count;
    int64_t add;
};

inline void rms_norm(const RmsNorm& args, const Context& context) {
    context.pool.for_rows(args.count, args.x.columns, [&](int64_t row) {
        normalise(args.out[row].data, args.x[row].data, args.weight.data, args.x.columns, float(args.eps), args.add);
    });
}

struct LayerNorm {
    Activations x;
    Reals weight, bias;
    double eps;
    Count count;
};

inline void layer_norm(const LayerNorm& args, const Context& context) {
    const int64_t width = args.x.columns;
    context.pool.for_rows(args.count, width, [&](int64_t row) {
        float* x = args.x[row].data;
        const auto add = [=](int64_t i, Floats sums) { return sums + load_some(x + i, width - i); };
        const float mean = sum_over(0, width, add) / float(width);
        for (int64_t i = 0; i < width; ++i) x[i] -= mean;
        normalise(x, x, args.weight.data, width, float(args.eps));
        for (int64_t i = 0; i < width; ++i) x[i] += args.bias.data[i];
    });
}

struct Multiply {
    Activations out, x, factors;
    Reals factor;  // if there are no `factors`
    Count count;
    int64_t gated, add;
    Activation activation;
    double soft_cap;
};

inline void multiply(const Multiply& args, const Context& context) {
    const int64_t width = args.out.columns;
    context.pool.for_rows(args.count, width, [&](int64_t row) {
        const Gate gate(args.activation);
        const float *x = args.x[row].data, *factors = args.factor.data == nullptr ? args.factors[row].data : nullptr;
        float* out = args.out[row].data;
        for (int64_t i = 0; i < width; i += kLanes) {
            const Floats by = factors != nullptr ? load_some(factors + i, width - i) : splat(*args.factor.data);
            Floats value = args.x.columns == 1 ? splat(*x) : load_some(x + i, width - i);
            value = args.gated ? gate(value, by) : value * by;
            if (args.soft_cap != 0) value = capped(value, float(args.soft_cap));
            store_some(out + i, args.add ? load_some(out + i, width - i) + value : value, width - i);
        }
    });
}

struct Gather {
    Activations out, x;
    Ints index;
    Count count;
};

// On one thread and in order, so rising indices can compact a buffer in place.
inline void gather(const Gather& args, const Context&) {
    for (int64_t row = 0; row < args.count; ++row) {
        const int64_t source = args.index.data != nullptr ? args.index[row] : row;
        std::memmove(args.out[row].data, args.x[source].data, args.x.columns * sizeof(float));
    }
}

inline void scatter(const Gather& args, const Context&) {
    for (int64_t row = 0; row < args.count; ++row)
        std::memmove(args.out[args.index[row]].data, args.x[row].data, args.x.columns * sizeof(float));
}

struct Restrict {
    Activations logits;
    Table<int32_t> allowed;
    Ints outputs;
    Count count;
};

inline void restrict(const Restrict& args, const Context& context) {
    Words lane_bits{};
    for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
    context.pool.for_rows(args.count, args.logits.columns, [&](int64_t mask) {
        const Reals logits = args.logits[args.outputs[mask]];
        const int32_t* allowed = args.allowed[mask].data;
        for (int64_t i = 0; i < logits.size; i += kLanes) {
            const Words bits = lane_bits & (uint32_t(allowed[i / 32]) >> i % 32);
            const Floats kept = bits != 0 ? load_some(logits.data + i, logits.size - i) : splat(-INFINITY);
            store_some(logits.data + i, kept, logits.size - i);
        }
    });
}

struct Spread {
    Activations out, x;
    Ints columns;
    Count count;
};

inline void spread(const Spread& args, const Context& context) {
    context.pool.for_rows(args.count, args.x.columns, [&](int64_t row) {
        const Reals out = args.out[row], x = args.x[row];
        for (int64_t i = 0; i < x.size; ++i) out[args.columns[i]] = x.data[i];
    });
}

struct Hidden {
    Activations vectors;
    Table<Bf16> slots;
    Batch batch;

    Bf16* slot(int64_t token, int64_t position) const {
        const int64_t page = batch.page_of(batch.token_rows[token], position);
        return slots[page].data + position % batch.page_size * vectors.columns;
    }
};

inline void store_hidden(const Hidden& args, const Context& context) {
    const int64_t width = args.vectors.columns;
    context.pool.for_rows(args.batch.token_count, width, [&](int64_t token) {
        const float* x = args.vectors[token].data;
        Bf16* slot = args.slot(token, args.batch.positions[token]);
        for (int64_t i = 0; i < width; i += kLanes)
            store_some(slot + i, narrow(load_some(x + i, width - i)), width - i);
    });
}

inline void load_previous_hidden(const Hidden& args, const Context& context) {
    const int64_t width = args.vectors.columns;
    context.pool.for_rows(args.batch.token_count, width, [&](int64_t token) {
        float* out = args.vectors[token].data;
        const int64_t position = args.batch.positions[token];
        if (position == 0) return void(std::fill_n(out, width, 0.f));
        const Bf16* slot = args.slot(token, position - 1);
        for (int64_t i = 0; i < width; ++i) out[i] = widen(slot[i]);
    });
}

}  // namespace baton::BATON_TIER
