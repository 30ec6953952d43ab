// The layout of one head's keys and values within a page, which all tiers share.
#pragma once

#include "buffers.h"

namespace baton {

constexpr int kSlab = 16;  // positions

// Attention reads slabs. A slab's keys are [pair of dims][position] and its values [pair of positions][dim],
// so both of its products run along pairs.
inline void put_in_slab(Bf16* keys, Bf16* values, int64_t slot, int64_t padded_dim, const Bf16* key, const Bf16* value,
                        int64_t dim) {
    for (int64_t d = 0; d < dim; d += 2) std::memcpy(keys + d * kSlab + slot * 2, key + d, sizeof(Pair));
    Bf16* to = values + slot / 2 * padded_dim * 2 + slot % 2;
    for (int64_t d = 0; d < dim; ++d) to[d * 2] = value[d];
}

// If the sizes allow it, a head's part of a page is slabs, each its keys and then its values.
// If not, it is a key and a value per position, and attention builds the slabs as it goes.
inline bool holds_slabs(const Attention& layer, const Batch& batch) {
    return batch.page_size % kSlab == 0 && layer.head_dim % 16 == 0;
}

// Where a position is kept. In slabs, that means something only for the first position of one.
inline Bf16* place_of(const Attention& layer, const Batch& batch, int64_t row, int64_t kv_head, int64_t position) {
    const int64_t slot = kv_head * batch.page_size + position % batch.page_size;
    return layer.kv[batch.page_of(row, position)].data + slot * 2 * layer.head_dim;
}

}  // namespace baton
