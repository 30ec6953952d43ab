// Waiting for another thread: spin briefly, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace baton {

using Nanoseconds = int64_t;
constexpr Nanoseconds kMicrosecond = 1000, kMillisecond = 1000 * kMicrosecond;

// The same clock in every process of a host.
inline Nanoseconds now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Conditions read only sequentially consistent atomics, so a waiter sees the change or `notify` sees the waiter.
class Signal {
public:
    template <class Condition>
    void wait(Condition holds, Nanoseconds spin_time) {
        if (spin(holds, spin_time)) return;
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, holds);
        --sleepers_;
    }

    template <class Condition>
    bool wait_at_most(Condition holds, Nanoseconds timeout) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        const bool held = changed_.wait_for(lock, std::chrono::nanoseconds(timeout), holds);
        --sleepers_;
        return held;
    }

    void notify() {
        if (sleepers_ == 0) return;
        { std::lock_guard lock(mutex_); }  // a waiter that has checked its condition is now asleep
        changed_.notify_all();
    }

    template <class Condition>
    static bool spin(Condition holds, Nanoseconds duration) {
        if (holds()) return true;
        const Nanoseconds start = now();
        for (Nanoseconds spent = 0; spent < duration; spent = now() - start) {
            if (spent > kSelfishTime) std::this_thread::yield();
            for (int i = 0; i < 8; ++i) {
                if (holds()) return true;
                relax();
            }
        }
        return false;
    }

private:
    // After this long, the thread that we wait for may itself be waiting for our core.
    static constexpr Nanoseconds kSelfishTime = 10 * kMicrosecond;

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
};

}  // namespace baton
