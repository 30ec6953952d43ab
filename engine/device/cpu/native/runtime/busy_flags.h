// The busy flags through which the workers of a host divide its cores.
#pragma once

#include "signal.h"

namespace baton {

// A flag is the time at which it expires, so a worker that is killed needs no cleaning up after.
// Nobody owns a slot: a worker that turns busy takes any that is down.
class BusyFlags {
public:
    using Flag = std::atomic<Nanoseconds>;

    BusyFlags(Flag* flags, int slots, int cores) : flags_(flags), slots_(slots), cores_(cores) {}
    BusyFlags(const BusyFlags& other) : BusyFlags(other.flags_, other.slots_, other.cores_) {}

    // Keep this worker's flag up, and say how many cores are its to use.
    int claim_share();
    void release();

    // Whether another worker's flag is up. Any thread may ask.
    bool has_others() const;

private:
    void raise_flag(Nanoseconds time);

    Flag* const flags_;
    const int slots_, cores_;
    std::atomic<int> slot_{-1};
    int share_ = 1;
    Nanoseconds expiry_ = 0, next_count_ = 0;
};

}  // namespace baton
