#include "busy_flags.h"

#include <algorithm>

namespace baton {
namespace {

constexpr Nanoseconds kLease = 500 * kMillisecond;  // longer than most kernels; each one renews it
constexpr Nanoseconds kCountInterval = 200 * kMicrosecond;

// An expiry too far ahead was written under another clock, before a reboot for instance.
bool is_up(Nanoseconds expiry, Nanoseconds time) { return expiry > time && expiry <= time + 2 * kLease; }

}  // namespace

int BusyFlags::claim_share() {
    const Nanoseconds time = now();
    if (time < next_count_) return share_;
    next_count_ = time + kCountInterval;
    raise_flag(time);
    int busy = 1, ahead = 0;
    for (int slot = 0; slot < slots_; ++slot) {
        if (slot == slot_ || !is_up(flags_[slot], time)) continue;
        ++busy;
        ahead += slot < slot_;
    }
    return share_ = std::max(1, cores_ / busy + (ahead < cores_ % busy));
}

bool BusyFlags::has_others() const {
    const Nanoseconds time = now();
    for (int slot = 0; slot < slots_; ++slot)
        if (slot != slot_ && is_up(flags_[slot], time)) return true;
    return false;
}

void BusyFlags::release() {
    if (slot_ >= 0) flags_[slot_].compare_exchange_strong(expiry_, 0);
    slot_ = -1;
    next_count_ = 0;
}

void BusyFlags::raise_flag(Nanoseconds time) {
    const Nanoseconds expiry = time + kLease;
    if (slot_ >= 0 && !flags_[slot_].compare_exchange_strong(expiry_, expiry)) slot_ = -1;  // expired and taken
    for (int slot = 0; slot_ < 0 && slot < slots_; ++slot) {
        Nanoseconds seen = flags_[slot];
        if (!is_up(seen, time) && flags_[slot].compare_exchange_strong(seen, expiry)) slot_ = slot;
    }
    expiry_ = expiry;
}

}  // namespace baton
