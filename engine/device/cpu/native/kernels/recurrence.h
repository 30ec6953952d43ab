// The recurrent layers. Every sum runs in one order, whatever the vector width, the threads and the spans are.
#pragma once

#include <vector>

#include "lookahead.h"
#include "rows.h"
#include "scratch.h"

namespace baton::BATON_TIER {

struct RowState {
    int32_t slot, start;
};

struct Convolution {
    Table<float> weights;
    Reals bias;
    Table<float> window;
};

struct Recur {
    Activations out, x;
    int64_t heads, key_heads, key_dim, value_dim, delta_rule;
    Table<float> state;
    Convolution keys, values;
    Reals log_rates, step_bias, skip;
    double least_step, most_step;
    Ints positions;
    Table<float> drafts;
    Spans spans;
    Records<RowState> states;
    Table<int32_t> rolling;
    int64_t page_size;
};

// A span, after the drafts of the last one that were accepted. Its tokens are convolved where they lie.
struct Run {
    const Recur* args;
    int64_t row, first, begin, final, end, offset;  // positions from `first` are replayed, and from `final` are drafts
    int64_t source, slot;                           // a source of -1 is zeros
    float *replayed, *gates;                        // room for the convolved drafts, and for each position's gates

    float* own(int64_t position) const { return args->x[offset + position - begin].data; }
    float* draft(int64_t index) const { return &args->drafts[row][index * args->x.columns]; }
    const float* raw(int64_t position) const { return position < begin ? draft(position - first) : own(position); }
    float* convolved(int64_t position) const {
        return position < begin ? replayed + (position - first) * args->x.columns : own(position);
    }
    float* gates_at(int64_t position) const { return gates + (position - first) * 2 * args->heads; }

    void keep_if_draft(int64_t position, int64_t column, int64_t width) const {
        if (position >= final) std::copy_n(own(position) + column, width, draft(position - final) + column);
    }

    // Calls write(page) for each page that takes the state after this position.
    template <class Write>
    void for_pages_after(int64_t position, const Write& write) const {
        if (position + 1 == final) write(slot);
        if (position < begin || (position + 1) % args->page_size != 0) return;
        if (const int64_t page = args->rolling[row][position / args->page_size]; page >= 0) write(page);
    }
};

inline const std::vector<Run>& plan_runs(const Recur& args) {
    static thread_local std::vector<Run> runs;
    static thread_local Scratch<float> scratch;
    const auto room = [&](const Run& run) {
        return (run.begin - run.first) * args.x.columns + (run.end - run.first) * 2 * args.heads;
    };
    runs.clear();
    int64_t total = 0;
    for (int64_t index = 0; index < args.spans.count; ++index) {
        const auto [row, begin, end, outputs, samples, future, lag, offset, pick] = args.spans.table[index];
        if (end <= begin) continue;
        const auto [slot, start] = args.states[row];
        const int64_t first = begin == start ? begin : args.positions[row], final = future ? begin + 1 : end;
        require(first <= begin && std::max(begin - first, end - final) * args.x.columns <= args.drafts.columns,
                "a span does not go on from its row's state");
        const int64_t source = begin != start ? slot : begin ? args.rolling[row][begin / args.page_size - 1] : -1;
        require(source >= 0 || begin == 0, "a span has no snapshot to start from");
        runs.push_back({&args, row, first, begin, final, end, offset, source, slot, nullptr, nullptr});
        args.positions[row] = int32_t(final), total += room(runs.back());
    }
    float* free = scratch.take(total);
    for (Run& run : runs) {
        run.replayed = free, run.gates = free + (run.begin - run.first) * args.x.columns;
        free += room(run);
    }
    return runs;
}

// One head's queries, keys or values, in every run. Its window is [taps - 1][width], the oldest first.
inline void convolve(const Recur& args, const std::vector<Run>& runs, int64_t unit) {
    const bool is_key = unit < 2 * args.key_heads;
    const Convolution& layer = is_key ? args.keys : args.values;
    const int64_t width = is_key ? args.key_dim : args.value_dim, taps = layer.weights.columns;
    const int64_t index = is_key ? unit : unit - 2 * args.key_heads, padded = round_up(width, kWidest);
    const int64_t column = index * width + (is_key ? 0 : args.keys.weights.rows);
    const int64_t in_window = (is_key ? unit % args.key_heads * 2 + unit / args.key_heads : index) * width * (taps - 1);
    const float length = unit < args.key_heads ? 1 / std::sqrt(float(width)) : 1;

    static thread_local Scratch<float> scratch;
    float *weights = scratch.take((2 * taps + 2) * padded), *ring = weights + taps * padded;
    float *bias = ring + taps * padded, *y = bias + padded;
    std::fill(weights, y, 0.f);
    for (int64_t i = 0; i < width; ++i) {
        const float* own = layer.weights[index * width + i].data;
        for (int64_t tap = 0; tap < taps; ++tap) weights[tap * padded + i] = own[tap];
    }
    if (layer.bias.data != nullptr) std::copy_n(layer.bias.data + index * width, width, bias);
    const auto after = [&](float* input) { return input + padded == bias ? ring : input + padded; };

    for (const Run& run : runs) {
        for (int64_t tap = 0; tap < taps - 1; ++tap) {
            if (run.source < 0) std::fill_n(ring + tap * padded, width, 0.f);
            else std::copy_n(layer.window[run.source].data + in_window + tap * width, width, ring + tap * padded);
        }
        float* newest = ring + (taps - 1) * padded;
        for (int64_t position = run.first; position < run.end; ++position, newest = after(newest)) {
            const float* raw = run.raw(position) + column;
            for (int64_t i = 0; i < width; i += 16) prefetch(raw + 4 * args.x.stride + i);
            std::copy_n(raw, width, newest);
            run.keep_if_draft(position, column, width);
            for (int64_t i = 0; i < padded; i += kLanes) {
                Floats sum = load(bias + i);
                float* input = newest;
                for (int64_t tap = 0; tap < taps; ++tap)
                    input = after(input), sum = fma(load(input + i), load(weights + tap * padded + i), sum);
                store(y + i, times_sigmoid(sum, sum));
            }
            const float scale = is_key && args.delta_rule ? length / std::sqrt(sum_of_squares(y, width) + 1e-6f) : 1;
            float* out = run.convolved(position) + column;
            for (int64_t i = 0; i < width; i += kLanes) store_some(out + i, load(y + i) * scale, width - i);
            run.for_pages_after(position, [&](int64_t page) {
                float *input = after(newest), *window = layer.window[page].data + in_window;
                for (int64_t tap = 0; tap < taps - 1; ++tap)
                    input = after(input), std::copy_n(input, width, window + tap * width);
            });
        }
    }
}

// For each position, every head's decay and then the strength of every head's update.
inline void compute_gates(const Recur& args, const Run& run) {
    const int64_t heads = args.heads, column = args.keys.weights.rows + args.values.weights.rows;
    for (int64_t position = run.first; position < run.end; ++position) {
        const float* raw = run.raw(position) + column;
        float* gates = run.gates_at(position);
        for (int64_t i = 0; i < heads; i += kLanes) {
            const auto at = [&](const float* each) { return load_some(each + i, heads - i); };
            const Floats unlimited = softplus(at(raw) + at(args.step_bias.data));
            const Floats step = at_most(float(args.most_step), max(splat(float(args.least_step)), unlimited));
            const Floats rate = exp(at_most(88, at(args.log_rates.data)));
            store_some(gates + i, exp(-rate * step), heads - i);
            store_some(gates + heads + i, args.delta_rule ? times_sigmoid(splat(1), at(raw + heads)) : step, heads - i);
        }
        run.keep_if_draft(position, column, args.x.columns - column);
    }
}

// A head's state lies in blocks of so many columns, each [key_dim][columns]. One of 128 rows takes half of an L1 cache.
constexpr int kStateColumns = 32, kStateVectors = kStateColumns / kLanes;

inline void copy_rows(float* to, int64_t to_width, const float* from, int64_t from_width, int64_t rows) {
    if (to_width == from_width) return void(std::copy_n(from, rows * to_width, to));
    for (int64_t row = 0; row < rows; ++row)
        std::copy_n(from + row * from_width, std::min(to_width, from_width), to + row * to_width);
}

// One block through a run. A token takes one pass, which also finds what the block recalls for the next token's key.
template <bool DeltaRule>
void scan(const Recur& args, const Run& run, int64_t head, int64_t column) {
    const int64_t rows = args.key_dim, width = std::min<int64_t>(kStateColumns, args.value_dim - column);
    const int64_t query_at = head / (args.heads / args.key_heads) * rows, key_at = query_at + args.key_heads * rows;
    const int64_t out_at = head * args.value_dim + column, value_at = args.keys.weights.rows + out_at;

    static thread_local Scratch<float> scratch;
    float* const block = scratch.take(rows * kStateColumns);
    if (run.source < 0 || width < kStateColumns) std::fill_n(block, rows * kStateColumns, 0.f);
    const float* stored = args.state[run.source < 0 ? run.slot : run.source].data + out_at * rows;
    if (run.source >= 0) copy_rows(block, kStateColumns, stored, width, rows);

    Floats recalled[kStateVectors] = {};
    if constexpr (DeltaRule) {
        const float* key = run.convolved(run.first) + key_at;
        for (int64_t row = 0; row < rows; ++row) {
            UNROLL for (int i = 0; i < kStateVectors; ++i)
                recalled[i] = fma(splat(key[row]), load(block + row * kStateColumns + i * kLanes), recalled[i]);
        }
    }
    for (int64_t position = run.first; position < run.end; ++position) {
        const float *inputs = run.convolved(position), *query = inputs + query_at, *key = inputs + key_at;
        const float* next_key = run.convolved(std::min(position + 1, run.end - 1)) + key_at;
        const float* later = inputs + 3 * args.x.stride;
        for (int64_t i = 0; i < rows; i += 16) prefetch_near(later + query_at + i), prefetch_near(later + key_at + i);
        for (int64_t i = 0; i < width; i += 16) prefetch_near(later + value_at + i);
        const Floats decay = splat(run.gates_at(position)[head]);
        const float strength = run.gates_at(position)[args.heads + head];
        Floats update[kStateVectors], read[kStateVectors] = {};
        UNROLL for (int i = 0; i < kStateVectors; ++i) {
            const Floats value = load_some(inputs + value_at + i * kLanes, width - i * kLanes);
            update[i] = (DeltaRule ? value - decay * recalled[i] : value) * strength, recalled[i] = Floats{};
            if (args.skip.data != nullptr) read[i] = value * args.skip.data[head];
        }
        const auto pass = [&](auto fetches) __attribute__((always_inline)) {
            for (int64_t row = 0; row < rows; ++row) {
                if constexpr (fetches)  // the block that this thread is likely to take next
                    for (int i = 0; i < kStateColumns; i += 16) prefetch(stored + (rows + row) * kStateColumns + i);
                const Floats written = splat(key[row]), asked = splat(query[row]), next = splat(next_key[row]);
                UNROLL for (int i = 0; i < kStateVectors; ++i) {
                    float* cells = block + row * kStateColumns + i * kLanes;
                    const Floats state = fma(written, update[i], load(cells) * decay);
                    store(cells, state);
                    read[i] = fma(asked, state, read[i]);
                    if constexpr (DeltaRule) recalled[i] = fma(next, state, recalled[i]);
                }
            }
        };
        position == run.first ? pass(std::true_type{}) : pass(std::false_type{});
        if (position >= run.begin) {
            float* out = args.out[run.offset + position - run.begin].data + out_at;
            UNROLL for (int i = 0; i < kStateVectors; ++i) store_some(out + i * kLanes, read[i], width - i * kLanes);
        }
        run.for_pages_after(position, [&](int64_t page) {
            copy_rows(args.state[page].data + out_at * rows, width, block, kStateColumns, rows);
        });
    }
}

inline void recur(const Recur& args, const Context& context) {
    const std::vector<Run>& runs = plan_runs(args);
    if (runs.empty()) return;
    const int64_t units = 2 * args.key_heads + args.heads, blocks = ceil_div(args.value_dim, kStateColumns);
    context.pool.for_tiles(units + runs.size(), [&](Tile tile) {
        tile.index < units ? convolve(args, runs, tile.index) : compute_gates(args, runs[tile.index - units]);
    });
    context.pool.for_tiles(runs.size() * args.heads * blocks, [&](Tile tile) {
        const int64_t head = tile.index / blocks % args.heads, column = tile.index % blocks * kStateColumns;
        (args.delta_rule ? scan<true> : scan<false>)(args, runs[tile.index / blocks / args.heads], head, column);
    });
}

struct GroupNorm {
    Activations out, x, gates;
    Reals weight;
    int64_t size;
    double eps;
    Count count;
};

inline void group_norm(const GroupNorm& args, const Context& context) {
    const int64_t width = args.x.columns;
    context.pool.for_rows(args.count, 4 * width, [&](int64_t row) {
        float* out = args.out[row].data;
        for (int64_t i = 0; i < width; i += args.size)
            normalise(out + i, args.x[row].data + i, &args.weight[i % args.weight.size], args.size, float(args.eps));
        if (args.gates.data == nullptr) return;
        const float* gates = args.gates[row].data;
        for (int64_t i = 0; i < width; i += kLanes) {
            const Floats gate = load_some(gates + i, width - i);
            store_some(out + i, times_sigmoid(gate, gate) * load_some(out + i, width - i), width - i);
        }
    });
}

}  // namespace baton::BATON_TIER
