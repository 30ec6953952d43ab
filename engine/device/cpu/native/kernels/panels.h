// The layout of a weight matrix, which all tiers share.
#pragma once

#include <algorithm>

#include "buffers.h"

namespace baton {

constexpr int kPanel = 32;  // columns in a panel
constexpr int kChunk = 32;  // inputs are padded with zeros to a multiple of this

// [panel][pair of inputs][column], so a product reads memory once, in order.
// A gated panel holds 16 gates and then their 16 up projections.
struct Matrix {
    Pair* data;
    int64_t outputs, inputs, gated;

    int64_t panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
    int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
    int64_t chunks() const { return ceil_div(inputs, kChunk); }
    int64_t panel_pairs() const { return chunks() * kChunk / 2 * kPanel; }
    Pair* panel(int64_t index) const { return data + index * panel_pairs(); }
    Pair* column(int64_t output) const { return panel(output / panel_outputs()) + output % panel_outputs(); }
};

// Fills the outputs from `first_row` on. The matrix starts as zeros.
inline void pack_rows(const Matrix& matrix, const Bf16* source, int64_t first_row, bool is_up) {
    constexpr int64_t kStrip = 128;  // inputs at a time, so that the scattered writes stay in the L1 cache
    for (int64_t top = first_row; top < matrix.outputs; top += kPanel) {
        for (int64_t left = 0; left < matrix.inputs; left += kStrip) {
            const int64_t width = std::min(kStrip, matrix.inputs - left);
            for (int64_t row = top; row < std::min(top + kPanel, matrix.outputs); ++row) {
                const Bf16* from = source + (row - first_row) * matrix.inputs + left;
                Pair* to = matrix.column(row) + (is_up ? kPanel / 2 : 0) + left / 2 * kPanel;
                for (int64_t pair = 0; pair < width / 2; ++pair)
                    std::memcpy(to + pair * kPanel, from + 2 * pair, sizeof(Pair));
                if (width % 2) to[width / 2 * kPanel] = from[width - 1];
            }
        }
    }
}

}  // namespace baton
