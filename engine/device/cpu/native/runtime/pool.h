// The threads that help the forward stream through a kernel's tiles.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "busy_flags.h"

namespace baton {

// Tiles are dealt out as one run of neighbours per thread, a lane, so that a thread can prefetch its next tile.
// One that finishes its lane takes from the others, so nothing waits for a thread that has not claimed a tile.
struct Tile {
    int64_t index;
    bool ends_lane;
    int lane, lanes;
};

inline int64_t lane_start(int64_t tiles, int lane, int lanes) { return (tiles * lane + lanes - 1) / lanes; }

// Starts a thread with default rounding and denormals, whatever its creator had set.
std::thread start_thread(const char* name, std::function<void()> body);

class Pool {
public:
    Pool(int threads, const BusyFlags& busy_flags) : busy_flags_(busy_flags), lanes_(threads) {}
    ~Pool() { close(); }

    void start();
    void close();
    const BusyFlags& busy_flags() const { return busy_flags_; }
    void rest() { busy_flags_.release(); }

    // How many threads a kernel may use now. For the forward stream's thread; others ask for the latest answer.
    int share();
    int last_share() const { return share_; }

    // Calls work(Tile) for each tile and returns when all are done. The caller's thread takes part.
    template <class Work>
    void for_tiles(int64_t tiles, const Work& work) {
        run(tiles, &work, [](const void* erased, Tile tile) { (*static_cast<const Work*>(erased))(tile); });
    }

    // Calls work(row) for each row, with enough rows in a tile to be worth handing over.
    template <class Work>
    void for_rows(int64_t rows, int64_t width, const Work& work) {
        const int64_t step = std::max<int64_t>(1, kTileElements / std::max<int64_t>(1, width));
        for_tiles((rows + step - 1) / step, [&](Tile tile) {
            const int64_t end = std::min(rows, (tile.index + 1) * step);
            for (int64_t row = tile.index * step; row < end; ++row) work(row);
        });
    }

private:
    using Invoke = void (*)(const void*, Tile);
    static constexpr int64_t kTileElements = 16384;

    struct alignas(64) Lane {
        std::atomic<uint64_t> range{0};  // end << 32 | next
        std::atomic<uint64_t> invitations{0};
        Signal invited;
    };

    void run(int64_t tiles, const void* work, Invoke invoke);
    void sweep(int own_lane);
    void help(int lane);

    BusyFlags busy_flags_;
    std::vector<Lane> lanes_;
    std::vector<std::thread> helpers_;
    std::atomic<bool> closing_{false};
    std::atomic<int> share_{0};

    // The job. It cannot end while a tile is held, so it is safe to read after claiming one.
    alignas(64) const void* work_ = nullptr;
    Invoke invoke_ = nullptr;
    std::atomic<int> lanes_in_use_{0};
    std::atomic<const char*> failure_{nullptr};

    alignas(64) std::atomic<int64_t> unfinished_{0};
    Signal finished_;
};

}  // namespace baton
