#include "pool.h"

#include <pthread.h>

#include <cfenv>

#include "kernel.h"

namespace baton {
namespace {

constexpr Nanoseconds kHelperSpin = 200 * kMicrosecond;  // bridges the serial kernels between two parallel ones
constexpr Nanoseconds kLeaderSpin = 60 * kMicrosecond;   // a later tile means its thread has lost its core

bool has_tile(uint64_t range) { return uint32_t(range) < range >> 32; }

}  // namespace

std::thread start_thread([[maybe_unused]] const char* name, std::function<void()> body) {
    return std::thread([=] {
#if defined(__linux__)
        pthread_setname_np(pthread_self(), name);
#endif
        std::fesetenv(FE_DFL_ENV);
        body();
    });
}

void Pool::start() {
    for (int lane = 1; lane < int(lanes_.size()); ++lane)
        helpers_.push_back(start_thread("baton-pool", [this, lane] { help(lane); }));
}

void Pool::close() {
    closing_ = true;
    for (Lane& lane : lanes_) lane.invited.notify();
    for (std::thread& helper : helpers_) helper.join();
    helpers_.clear();
}

int Pool::share() {
    const int threads = std::min(busy_flags_.claim_share(), int(lanes_.size()));
    if (threads != share_) share_ = threads;
    return threads;
}

void Pool::run(int64_t tiles, const void* work, Invoke invoke) {
    const int lanes = int(std::min<int64_t>(share(), tiles));
    if (lanes <= 1) {
        for (int64_t index = 0; index < tiles; ++index) invoke(work, {index, index + 1 == tiles, 0, 1});
        return;
    }
    work_ = work;
    invoke_ = invoke;
    lanes_in_use_ = lanes;
    unfinished_ = tiles;
    for (int lane = 0; lane < lanes; ++lane) {
        lanes_[lane].range = uint64_t(lane_start(tiles, lane + 1, lanes)) << 32 | lane_start(tiles, lane, lanes);
        if (lane == 0) continue;
        ++lanes_[lane].invitations;
        lanes_[lane].invited.notify();
    }
    sweep(0);
    finished_.wait([this] { return unfinished_ == 0; }, kLeaderSpin);
    if (failure_ != nullptr) throw Failure{failure_.exchange(nullptr)};
}

void Pool::sweep(int own_lane) {
    int64_t done = 0;
    for (int step = 0, lanes = lanes_in_use_; step < lanes; ++step) {
        const int lane = (own_lane + step) % lanes;
        std::atomic<uint64_t>& range = lanes_[lane].range;
        while (has_tile(range)) {
            const uint64_t claimed = range++;
            if (!has_tile(claimed)) break;
            const Tile tile{uint32_t(claimed), !has_tile(claimed + 1), lane, lanes_in_use_};
            if (const char* problem = problem_in([&] { invoke_(work_, tile); })) failure_ = problem;
            ++done;
        }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void Pool::help(int lane) {
    Lane& own = lanes_[lane];
    for (uint64_t seen = 0; !closing_;) {
        own.invited.wait([&] { return own.invitations != seen || closing_; }, kHelperSpin);
        seen = own.invitations;
        sweep(lane);
    }
}

}  // namespace baton
