// Fetching weights from memory ahead of the products that use them. It never changes a bit.
#pragma once

#include "panels.h"
#include "vector.h"

namespace baton::BATON_TIER {

// Into the L2 cache, and into the L1.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }

// The weights that this thread needs next: as many bytes as a panel has, to fetch while `passes` blocks use one.
struct Upcoming {
    const char* next;
    int64_t passes;
};

// An Intel core follows each page with a prefetcher of its own, so it reads faster from several at once.
INLINE bool reads_faster_interleaved() {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

// A Zen 3 core reads half again as fast when its own prefetcher follows several panels as when it is told what to
// fetch. Where it must be told, it too prefers them interleaved, if the runs are pages apart.
constexpr int kAbreast = 4;
INLINE bool reads_faster_abreast() { return kLanes == 8 && !reads_faster_interleaved(); }

// Fetching them evenly through a tile keeps memory busy during its sums. It moves `Runs` times in a chunk.
template <int ChunkBytes, int ColumnPasses, int Runs = kChunk / 4>
class Lookahead {
public:
    INLINE Lookahead(Upcoming& upcoming, int64_t chunks) : at_(upcoming.next) {
        const int64_t step = upcoming.passes ? ceil_div(kRunBytes, upcoming.passes * ColumnPasses) : 0;
        const bool on_zen = reads_faster_abreast() && chunks * ChunkBytes >= 24 << 10;
        const bool interleaved = upcoming.passes <= 2 && (on_zen || reads_faster_interleaved());
        stride_ = interleaved ? chunks * kRunBytes : step;
        rewind_ = interleaved ? Runs * stride_ - step : 0;
        upcoming.next += (Runs * stride_ - rewind_) * chunks * ColumnPasses;
    }

    INLINE void advance() {
        UNROLL for (int line = 0; line < kLines; ++line) prefetch(at_ + 64 * line);
        at_ += stride_;
    }

    INLINE void end_chunk() { at_ -= rewind_; }

private:
    static constexpr int kRunBytes = ChunkBytes / Runs;
    static constexpr int kLines = ceil_div(kRunBytes, 64 * ColumnPasses);
    const char* at_;
    int64_t stride_, rewind_;
};

}  // namespace baton::BATON_TIER
