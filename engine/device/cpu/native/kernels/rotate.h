// Position encoding, and the writing of keys and values to their pages.
#pragma once

#include "pages.h"
#include "rows.h"
#include "scratch.h"

namespace baton::BATON_TIER {

struct RotateAndStore {
    Activations qkv;
    Attention layer;
    Batch batch;
};

inline void rotate_head(float* out, const float* head, const Reals& norm, const float* angles, const Attention& layer) {
    if (norm.data != nullptr) {
        normalise(out, head, norm.data, layer.head_dim, float(layer.eps));
        head = out;
    }
    const int64_t half = layer.rotation.columns / 2;
    if (out != head) std::copy(head + 2 * half, head + layer.head_dim, out + 2 * half);
    for (int64_t i = 0; i < half; i += kLanes) {
        const int64_t left = half - i;
        const Floats cos = load_some(angles + i, left), sin = load_some(angles + half + i, left);
        const Floats a = load_some(head + i, left), b = load_some(head + half + i, left);
        store_some(out + i, a * cos - b * sin, left);
        store_some(out + half + i, b * cos + a * sin, left);
    }
}

inline void rotate_and_store_token(const RotateAndStore& args, int64_t token) {
    const auto& [qkv, layer, batch] = args;
    const int64_t dim = layer.head_dim, padded = round_up(dim, kLanes);
    const int64_t row = batch.token_rows[token], position = batch.positions[token];
    const float* angles = layer.rotation.columns != 0 ? layer.rotation[position].data : nullptr;
    float* heads = qkv[token].data;
    for (int64_t head = 0; head < layer.heads; ++head)
        rotate_head(heads + head * dim, heads + head * dim, layer.q_norm, angles, layer);
    if (!layer.stores) return;

    static thread_local Scratch<float> scratch;
    float* rotated = scratch.take(3 * padded);
    float* normed_value = rotated + 2 * padded;
    Bf16 *key = reinterpret_cast<Bf16*>(rotated + padded), *value = key + padded;
    for (int64_t head = 0; head < layer.kv_heads; ++head) {
        const float* raw_key = heads + (layer.heads + head) * dim;
        const float* raw_value = raw_key + layer.kv_heads * dim;
        rotate_head(rotated, raw_key, layer.k_norm, angles, layer);
        if (layer.v_norm.data != nullptr) {
            normalise(normed_value, raw_value, layer.v_norm.data, dim, float(layer.eps));
            raw_value = normed_value;
        }
        for (int64_t i = 0; i < dim; i += kLanes) {
            store(key + i, narrow(load(rotated + i)));
            store(value + i, narrow(load_some(raw_value + i, dim - i)));
        }
        if (holds_slabs(layer, batch)) {
            Bf16* slab = place_of(layer, batch, row, head, position - position % kSlab);
            put_in_slab(slab, slab + kSlab * dim, position % kSlab, dim, key, value, dim);
        } else {
            Bf16* place = place_of(layer, batch, row, head, position);
            std::copy_n(value, dim, std::copy_n(key, dim, place));
        }
    }
}

inline void rotate_and_store(const RotateAndStore& args, const Context& context) {
    // Scattered writes make an element cost about twice what it does elsewhere.
    context.pool.for_rows(args.batch.token_count, 2 * args.qkv.columns,
                          [&](int64_t token) { rotate_and_store_token(args, token); });
}

}  // namespace baton::BATON_TIER
