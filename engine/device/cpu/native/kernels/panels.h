// The layouts of a weight matrix, which all tiers share.
#pragma once

#include <algorithm>

#include "buffers.h"

namespace baton {

constexpr int kPanel = 32;  // columns in a panel
constexpr int kChunk = 32;  // inputs are padded with zeros to a multiple of this

// Added to a number below 2^22, it leaves the nearest integer in the low bits.
constexpr float kIntegerRounder = 0x1.8p23f;

// What takes numbers no larger than `largest` to at most `most`. Those too small to invert become 0.
inline float factor_to(float most, float largest) { return largest > 1e-30f ? most / largest : 0; }

// One chunk of a panel in int8. Each column has a scale of its own.
struct ByteChunk {
    uint8_t quads[kChunk / 4][kPanel][4];  // plus 128, since integer dot products want one side unsigned
    Bf16 scales[kPanel / 2][2];            // a pair is two columns, half a panel apart

    Bf16& scale(int64_t column) { return scales[column % (kPanel / 2)][column / (kPanel / 2)]; }
};

// One in int4. A column's word has 8 inputs, the first lowest. The panel ends with a float factor for each column.
struct NibbleChunk {
    uint32_t words[kChunk / 8][kPanel];
    Bf16 scales[kPanel];
    uint8_t zeros[kPanel];
};

enum class Codes : int64_t { kNone, kInt4, kInt8, kFp4, kFp8 };

// That of engine/formats.py, and what follows from it for one matrix.
struct Format {
    Codes codes;
    int64_t group, scale_bytes, zeros, ordered, groups, panel_bytes;
};

// A panel in such a format. Its parts lie in this order.
struct CodePanel {
    const char* codes;     // [step][column]; codes.h reads them
    const void* scales;    // [group][column]
    const uint8_t* zeros;  // likewise
    const float* factors;  // [column]
};

// A panel is [pair of inputs][column] in bf16, chunks or a CodePanel, so a product reads memory in order.
// A gated panel holds 16 gates and then their 16 up projections. A `quantized` matrix has chunks and int8 inputs.
struct Matrix {
    char* data;
    int64_t outputs, inputs, gated, quantized;
    Format format{};

    bool is_coded() const { return format.codes != Codes::kNone; }
    int64_t panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
    int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
    int64_t chunks() const { return ceil_div(inputs, kChunk); }

    int64_t panel_bytes() const {
        if (is_coded()) return format.panel_bytes;
        return chunks() * (quantized ? sizeof(ByteChunk) : kChunk * kPanel * sizeof(Bf16));
    }

    template <class Element>
    Element* panel(int64_t index) const {
        return reinterpret_cast<Element*>(data + index * panel_bytes());
    }

    CodePanel code_panel(int64_t index) const {
        const int64_t cells = format.groups * kPanel;
        const bool has_nibbles = format.codes == Codes::kInt4 || format.codes == Codes::kFp4;
        const char *codes = panel<char>(index), *scales = codes + (cells * format.group >> has_nibbles);
        const auto* zeros = reinterpret_cast<const uint8_t*>(scales + cells * format.scale_bytes);
        return {codes, scales, zeros, reinterpret_cast<const float*>(zeros + cells * format.zeros)};
    }

    // The input that each stored one is, or null. It follows the panels.
    const int32_t* order() const { return format.ordered ? panel<int32_t>(panels()) : nullptr; }
};

inline void read_chunk(Bf16 (&to)[kChunk], const Bf16* from, int64_t left) {
    if (left >= kChunk) std::memcpy(to, from, sizeof to);
    else std::memcpy(to, from, left * sizeof(Bf16));
}

inline void pack_pairs(Pair* column, const Bf16* from, int64_t width) {
    const int16_t least = int16_t(bit_cast<uint32_t>(kLeastFactor) >> 16);
    for (int64_t start = 0; start < width; start += kChunk) {
        Bf16 values[kChunk] = {};
        read_chunk(values, from + start, width - start);
        for (Bf16& value : values) value = int16_t(value & 0x7FFF) < least ? 0 : value;
        for (int i = 0; i < kChunk; i += 2, column += kPanel) std::memcpy(column, values + i, sizeof(Pair));
    }
}

inline void pack_bytes(ByteChunk* chunk, int64_t column, const Bf16* from, int64_t width) {
    for (int64_t start = 0; start < width; start += kChunk, ++chunk) {
        Bf16 values[kChunk] = {};
        read_chunk(values, from + start, width - start);
        int16_t largest = 0;
        for (int i = 0; i < kChunk; ++i) largest = std::max(largest, int16_t(values[i] & 0x7FFF));
        const Bf16 scale = (bit_cast<uint32_t>(widen(largest) / 127) + 0xFFFF) >> 16;  // rounded up, so nothing clips
        const float factor = factor_to(1, widen(scale));
        uint8_t bytes[kChunk];
        for (int i = 0; i < kChunk; ++i)
            bytes[i] = uint8_t(bit_cast<uint32_t>(widen(values[i]) * factor + (kIntegerRounder + 128)));
        for (int quad = 0; quad < kChunk / 4; ++quad) std::memcpy(chunk->quads[quad][column], bytes + 4 * quad, 4);
        chunk->scale(column) = scale;
    }
}

// Fills the outputs from `first_row` on. The matrix starts as zeros.
inline void pack_rows(const Matrix& matrix, const Bf16* source, int64_t first_row, bool is_up) {
    constexpr int64_t kStrip = 128;  // inputs at a time, so that the scattered writes stay in the L1 cache
    for (int64_t top = first_row; top < matrix.outputs; top += kPanel) {
        for (int64_t left = 0; left < matrix.inputs; left += kStrip) {
            const int64_t width = std::min(kStrip, matrix.inputs - left);
            for (int64_t row = top; row < std::min(top + kPanel, matrix.outputs); ++row) {
                const Bf16* from = source + (row - first_row) * matrix.inputs + left;
                const int64_t panel = row / matrix.panel_outputs();
                const int64_t column = row % matrix.panel_outputs() + (is_up ? kPanel / 2 : 0);
                if (matrix.quantized) pack_bytes(matrix.panel<ByteChunk>(panel) + left / kChunk, column, from, width);
                else pack_pairs(matrix.panel<Pair>(panel) + left / 2 * kPanel + column, from, width);
            }
        }
    }
}

inline float fp8_value(uint32_t code) { return bit_cast<float>((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f; }

// Of a column's stored input `i`, before its zero point and scales.
inline float code_value(Codes kind, const char* codes, int64_t column, int64_t i) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(codes);
    if (kind == Codes::kInt8) return bytes[((i / 8 * 2 + i / 2 % 2) * kPanel + column) * 4 + i / 4 % 2 * 2 + i % 2];
    if (kind == Codes::kFp8) return fp8_value(bytes[(i / 2 * kPanel + column) * 2 + i % 2]);
    const int code = bytes[(i / 8 * kPanel + column) * 4 + i / 2 % 4] >> i % 2 * 4 & 15;
    constexpr float kSizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return kind == Codes::kInt4 ? code : code & 8 ? -kSizes[code & 7] : kSizes[code];
}

inline void unpack_codes(float* out, const Matrix& matrix, const CodePanel& panel, int64_t column) {
    const Format& format = matrix.format;
    const int32_t* order = matrix.order();
    const int middle = format.codes == Codes::kInt4 ? 8 : format.codes == Codes::kInt8 ? 128 : 0;
    for (int64_t start = 0, at = column; start < matrix.inputs; start += format.group, at += kPanel) {
        const float zero = format.zeros ? panel.zeros[at] : middle;
        const float scale = format.scale_bytes == 4   ? static_cast<const float*>(panel.scales)[at]
                            : format.scale_bytes == 2 ? widen(static_cast<const Bf16*>(panel.scales)[at])
                                                      : fp8_value(static_cast<const uint8_t*>(panel.scales)[at]);
        for (int64_t i = start; i < std::min(start + format.group, matrix.inputs); ++i)
            out[order != nullptr ? order[i] : i] =
                (code_value(format.codes, panel.codes, column, i) - zero) * scale * panel.factors[column];
    }
}

inline void unpack_row(float* out, const Matrix& matrix, int64_t row) {
    const int64_t panel = row / matrix.panel_outputs(), column = row % matrix.panel_outputs();
    if (matrix.is_coded() && matrix.quantized) {
        const NibbleChunk* chunks = matrix.panel<NibbleChunk>(panel);
        const float factor = reinterpret_cast<const float*>(chunks + matrix.chunks())[column];
        for (int64_t i = 0; i < matrix.inputs; ++i) {
            const NibbleChunk& chunk = chunks[i / kChunk];
            const int code = chunk.words[i % kChunk / 8][column] >> i % 8 * 4 & 15;
            out[i] = float(code - chunk.zeros[column]) * widen(chunk.scales[column]) * factor;
        }
    } else if (matrix.is_coded()) {
        unpack_codes(out, matrix, matrix.code_panel(panel), column);
    } else if (matrix.quantized) {
        ByteChunk* chunks = matrix.panel<ByteChunk>(panel);
        for (int64_t i = 0; i < matrix.inputs; ++i) {
            ByteChunk& chunk = chunks[i / kChunk];
            out[i] = float(chunk.quads[i % kChunk / 4][column][i % 4] - 128) * widen(chunk.scale(column));
        }
    } else {
        const Pair* pairs = matrix.panel<Pair>(panel) + column;
        for (int64_t i = 0; i < matrix.inputs; ++i) out[i] = widen(Bf16(pairs[i / 2 * kPanel] >> i % 2 * 16));
    }
}

}  // namespace baton
