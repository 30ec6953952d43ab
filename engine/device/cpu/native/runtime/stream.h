// A thread that runs graphs in order.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "kernel.h"
#include "pool.h"

namespace baton {

// When a stream reached an event; 0 until then.
using EventTime = std::atomic<Nanoseconds>;

struct KernelTime {
    const char* name;
    Nanoseconds start, end;
};

// A Python function. False if it raised, which the host hears of when it next waits for an event.
struct HostCall {
    bool (*function)(void*);
    void* argument;

    bool operator()() const { return function(argument); }
};

// The host owns every graph and event, and keeps them until `finished` has passed them.
class Stream {
public:
    Stream(Pool& pool, bool leads_pool) : pool_(pool), leads_pool_(leads_pool) {}
    ~Stream() { close(); }

    void start();
    void close();
    void submit(const Call* begin, const Call* end);

    void reach(EventTime& event);
    void hold_until(const EventTime& event, Stream& source);
    bool wait_from_host(const EventTime& event, Nanoseconds timeout);

    // The kernels that have finished since the last call, valid until the next. The first call starts the timing.
    const std::vector<KernelTime>& take_kernel_times();

    int64_t finished_graphs() const { return finished_graphs_; }
    int64_t finished_kernels() const { return finished_kernels_; }
    const char* failure() const { return failed_ ? failure_.c_str() : nullptr; }

private:
    struct Graph {
        const Call *begin, *end;
    };

    void serve();
    void run(Graph graph);
    void note_time(const Kernel& kernel, Nanoseconds start);
    template <class Condition>
    void idle(Signal& signal, Condition until);

    Pool& pool_;
    const bool leads_pool_;
    std::thread thread_;
    std::mutex queue_mutex_;
    std::deque<Graph> queue_;
    std::atomic<int64_t> submitted_graphs_{0}, finished_graphs_{0}, finished_kernels_{0};
    std::atomic<bool> closing_{false}, failed_{false}, timing_{false};
    std::mutex times_mutex_;
    std::vector<KernelTime> times_, taken_times_;
    std::string failure_;
    Signal submitted_, reached_;
};

extern const Kernel kStreamKernels[], kExchangeKernels[];

}  // namespace baton
