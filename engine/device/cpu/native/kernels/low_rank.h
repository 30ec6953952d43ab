// LoRA's products. A tile is a block of rows with the same factors, which it takes through A and then through B.
// The factors of a segment, and then those of the next, are read in order, two cache lines of bf16 pairs at a step.
#pragma once

#include <vector>

#include "../runtime/pool.h"
#include "product.h"
#include "scratch.h"

namespace baton::BATON_TIER {

constexpr int kLine = 16;       // pairs in a cache line, and ranks in a panel of A
constexpr int kWidthStep = 64;  // as in engine/device/low_rank.py

struct LowRank {
    struct Segment {
        int64_t input, output, outputs;
    };

    Table<float> slots;  // null if there is none
    Table<Bf16> factors;
    Table<int32_t> places;
    Array<Segment> segments;
    int64_t inputs;
};

// sums[row][side * kLine + i] takes pair i of each step's first or second line. A step uses the operands `Advance`
// after the last one's, and its second line those `Apart` after its first line's.
template <int Rows, int Advance, int Apart>
INLINE void sweep(float (&results)[Rows][2 * kLine], const Operand* operands, int stride, const Pair* lines,
                  int64_t steps) {
    constexpr int kVectors = kLine / kLanes, kSides = Rows * kVectors <= (kLanes == 16 ? 6 : 4) ? 2 : 1;
    for (int first = 0; first < 2; first += kSides) {
        Floats sums[kSides][Rows][kVectors] = {};
        for (int64_t step = 0; step < steps; ++step) {
            UNROLL for (int side = 0; side < kSides; ++side) {
                const Pair* line = lines + (2 * step + first + side) * kLine;
                prefetch_near(line + 32 * kLine);
                Words pairs[kVectors];
                UNROLL for (int v = 0; v < kVectors; ++v) pairs[v] = load<Words>(line + v * kLanes);
                add_products(sums[side], pairs, operands + step * Advance + (first + side) * Apart, stride);
            }
        }
        UNROLL for (int side = 0; side < kSides; ++side)
            UNROLL for (int row = 0; row < Rows; ++row)
                UNROLL for (int v = 0; v < kVectors; ++v)
                    store(&results[row][(first + side) * kLine + v * kLanes], sums[side][row][v]);
    }
}

// The rows of one product that have factors in it.
class AdaptedRows {
public:
    struct Row {
        const int32_t* places;  // rows with the same have the same factors
        const Bf16* factors;
        int64_t from, to;  // its row of the inputs, and of the outputs
    };

    struct Operands {
        Activations out, x;
        Ints ids;  // in place of `x`: the one input of each row that is 1
        float scale;
        bool add;
    };

    void clear() { rows_.clear(); }
    const std::vector<Row>& rows() const { return rows_; }

    // The slot is that of `token`.
    void add(const LowRank& delta, int64_t token, int64_t expert, int64_t from, int64_t to) {
        const int64_t slot = int64_t(delta.slots[token][0]) - 1, count = 2 * delta.segments.size;
        if (slot < 0) return;
        const int32_t* places = &delta.places[slot][(expert + 1) * count - 1] + 1 - count;
        for (int64_t i = 1; i < count; i += 2)
            if (places[i] > 0) return rows_.push_back({places, delta.factors[slot].data, from, to});
    }

    void run(const LowRank& delta, const Operands& operands, Pool& pool) {
        if (rows_.empty()) return;
        const auto before = [](const Row& a, const Row& b) { return a.places < b.places; };
        if (!std::is_sorted(rows_.begin(), rows_.end(), before)) std::sort(rows_.begin(), rows_.end(), before);
        starts_.clear();
        for (auto run = rows_.begin(); run != rows_.end();) {
            const int64_t size = std::upper_bound(run, rows_.end(), *run, before) - run;
            for (int64_t blocks = ceil_div(size, kBlockRows), block = 0; block < blocks; ++block)
                starts_.push_back(run - rows_.begin() + size * block / blocks);
            run += size;
        }
        const int64_t blocks = starts_.size(), segments = delta.segments.size;
        const int64_t parts = blocks < 2 * pool.last_share() ? segments : 1;  // few blocks would leave threads idle
        starts_.push_back(rows_.size());
        pool.for_tiles(blocks * parts, [&](Tile tile) {
            const int64_t block = tile.index / parts, first = tile.index % parts;
            const int64_t count = starts_[block + 1] - starts_[block];
            multiply(delta, operands, &rows_[starts_[block]], count, first, parts > 1 ? first + 1 : segments);
        });
    }

    // Gives each of `count` rows `width` numbers to add to its products, or null. They last until the next call.
    void run_aside(const float** results, int64_t count, int64_t width, const LowRank& delta, const Activations& x,
                   Pool& pool) {
        const Activations out{aside_.take(rows_.empty() ? 0 : count * width), count, width, width};
        std::fill_n(results, count, nullptr);
        for (const Row& row : rows_) results[row.to] = out[row.to].data;
        run(delta, {out, x, {}, 1, false}, pool);
    }

private:
    // A is [panel of ranks][pair of inputs][rank]. A rank's sum has two parts, of the even pairs and of the odd ones.
    template <int Rows>
    static void shrink(Operand* hidden, int64_t rank, const Operand* x, int stride, const Pair* a, int64_t inputs) {
        for (int64_t first = 0; first < rank; first += kLine, a += inputs / 2 * kLine) {
            alignas(64) float sums[Rows][2 * kLine];
            sweep<Rows, 4, 2>(sums, x, stride, a, inputs / 4);
            for (int row = 0; row < Rows; ++row)
                UNROLL for (int i = 0; i < kLine; i += kLanes)
                    store_operands(hidden + row * rank + first + i, load(&sums[row][i]) + load(&sums[row][kLine + i]));
        }
    }

    static void look_up(Operand* hidden, int64_t rank, int64_t id, const Pair* a, int64_t inputs) {
        for (int64_t i = 0; i < rank; i += kLanes) {
            const Words pairs = load<Words>(a + (i / kLine * inputs / 2 + id / 2) * kLine + i % kLine);
            store_operands(hidden + i, (Floats)(id % 2 ? pairs & 0xFFFF0000 : pairs << 16));
        }
    }

    // B is [panel of outputs][pair of ranks][output].
    template <int Rows>
    static void expand(float* const* out, int64_t outputs, const Operand* hidden, int64_t rank, const Pair* b,
                       float scale, bool add) {
        for (int64_t first = 0; first < outputs; first += 2 * kLine, b += rank * kLine) {
            alignas(64) float sums[Rows][2 * kLine];
            for (int row = 0; row < Rows; ++row)
                UNROLL for (int i = 0; i < 2; ++i) __builtin_prefetch(out[row] + first + (8 + i) * kLine, 1);
            sweep<Rows, 2, 0>(sums, hidden, rank, b, rank / 2);
            for (int row = 0; row < Rows; ++row) {
                UNROLL for (int i = 0; i < 2 * kLine; i += kLanes) {
                    float* to = out[row] + first + i;
                    const Floats value = load(&sums[row][i]) * scale;
                    store_some(to, add ? load_some(to, outputs - first - i) + value : value, outputs - first - i);
                }
            }
        }
    }

    static void multiply(const LowRank& delta, const Operands& args, const Row* rows, int64_t count, int64_t begin,
                         int64_t end) {
        static thread_local Scratch<Operand> x_scratch, hidden_scratch;
        const int64_t inputs = round_up(delta.inputs, kWidthStep), stride = inputs + 2 * kLine;
        Operand* x = args.ids.data != nullptr ? nullptr : x_scratch.take(count * stride);
        int64_t filled = -1;
        for (int64_t index = begin; index < end; ++index) {
            const auto segment = delta.segments[index];
            const int64_t start = rows->places[2 * index], rank = rows->places[2 * index + 1];
            const int64_t last = start + rank * (inputs + round_up(segment.outputs, kWidthStep));
            require(start >= 0 && rank >= 0 && rank % kLine == 0 && last <= delta.factors.columns,
                    "an adapter's factors are out of range");
            float* out[kBlockRows];
            for (int row = 0; row < count; ++row) {
                out[row] = args.out[rows[row].to].data + segment.output;
                if (rank == 0 && !args.add) std::fill_n(out[row], segment.outputs, 0.f);
            }
            if (rank == 0) continue;
            const Pair* a = reinterpret_cast<const Pair*>(rows->factors + start);
            Operand* hidden = hidden_scratch.take(count * rank);
            for (int row = 0; row < count && x == nullptr; ++row) {
                const int64_t id = args.ids[rows[row].from];
                require(id >= 0 && id < delta.inputs, "a token id is out of range");
                look_up(hidden + row * rank, rank, id, a, inputs);
            }
            for (int row = 0; row < count && x != nullptr && filled != segment.input; ++row) {
                const float* from = args.x[rows[row].from].data + segment.input;
                for (int64_t i = 0, width = delta.inputs; i < inputs; i += kLanes)
                    store_operands(x + row * stride + i, load_some(from + i, width - i));
            }
            filled = segment.input;
            with_constant_rows(count, [&](auto size) {
                if (x != nullptr) shrink<size()>(hidden, rank, x, stride, a, inputs);
                expand<size()>(out, segment.outputs, hidden, rank, a + rank * inputs / 2, args.scale, args.add);
            });
        }
    }

    std::vector<Row> rows_;
    std::vector<int64_t> starts_;  // of each block
    Scratch<float> aside_;
};

// For the forward stream's thread.
inline AdaptedRows& adapted_rows(const LowRank& delta, int64_t count) {
    static thread_local AdaptedRows rows;
    rows.clear();
    for (int64_t row = 0; row < count; ++row) rows.add(delta, row, 0, row, row);
    return rows;
}

struct AddLowRank {
    Activations out, x;
    Ints ids;
    LowRank delta;
    Count count;
    double scale;
};

inline void add_low_rank(const AddLowRank& args, const Context& context) {
    adapted_rows(args.delta, args.count)
        .run(args.delta, {args.out, args.x, args.ids, float(args.scale), true}, context.pool);
}

}  // namespace baton::BATON_TIER
