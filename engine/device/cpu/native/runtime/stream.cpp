#include "stream.h"

#include <cstring>

namespace baton {

void Stream::start() {
    thread_ = start_thread(leads_pool_ ? "baton-forward" : "baton-stream", [this] { serve(); });
}

void Stream::close() {
    closing_ = true;
    submitted_.notify();
    if (thread_.joinable()) thread_.join();
}

void Stream::submit(const Call* begin, const Call* end) {
    {
        std::lock_guard lock(queue_mutex_);
        queue_.push_back({begin, end});
    }
    ++submitted_graphs_;
    submitted_.notify();
}

void Stream::reach(EventTime& event) {
    event = now();
    reached_.notify();
}

bool Stream::wait_from_host(const EventTime& event, Nanoseconds timeout) {
    return reached_.wait_at_most([&] { return event != 0; }, timeout);
}

// Only the forward stream spins: the others would take a core from it.
template <class Condition>
void Stream::idle(Signal& signal, Condition until) {
    if (leads_pool_) {
        if (Signal::spin(until, 100 * kMicrosecond)) return;
        pool_.rest();
    }
    signal.wait(until, 0);
}

void Stream::hold_until(const EventTime& event, Stream& source) {
    idle(source.reached_, [&] { return event != 0; });
}

void Stream::serve() {
    const auto has_work = [this] { return submitted_graphs_ > finished_graphs_; };
    while (true) {
        idle(submitted_, [&] { return has_work() || closing_; });
        if (!has_work()) break;
        std::unique_lock lock(queue_mutex_);
        const Graph graph = queue_.front();
        queue_.pop_front();
        lock.unlock();
        run(graph);
        ++finished_graphs_;
    }
    if (leads_pool_) pool_.rest();
}

// Work goes on after a failure, since later events must still be reached.
void Stream::run(Graph graph) {
    for (const Call* call = graph.begin; call != graph.end; call = call->next()) {
        const Context context{*this, pool_, call, graph.end};
        const Nanoseconds start = timing_ ? now() : 0;
        const char* problem = problem_in([&] {
            call->kernel->run(call->arguments(), context);
            if (start != 0) note_time(*call->kernel, start);
        });
        if (problem != nullptr && !failed_) {
            failure_ = std::string(call->kernel->name) + ": " + problem;
            failed_ = true;
        }
        ++finished_kernels_;
    }
}

void Stream::note_time(const Kernel& kernel, Nanoseconds start) {
    constexpr size_t kMostTimes = 1 << 16;
    const Nanoseconds end = now();
    std::lock_guard lock(times_mutex_);
    if (times_.size() < kMostTimes) times_.push_back({kernel.name, start, end});
}

const std::vector<KernelTime>& Stream::take_kernel_times() {
    timing_ = true;
    taken_times_.clear();
    std::lock_guard lock(times_mutex_);
    times_.swap(taken_times_);
    return taken_times_;
}

namespace {

struct Record {
    EventTime* event;
};
void record(const Record& args, const Context& context) { context.stream.reach(*args.event); }

struct Wait {
    const EventTime* event;
    Stream* source;
};
void wait(const Wait& args, const Context& context) { context.stream.hold_until(*args.event, *args.source); }

struct Copy {
    void* target;
    const void* source;
    int64_t bytes;
};
void copy(const Copy& args, const Context&) {
    if (args.bytes > 0) std::memmove(args.target, args.source, args.bytes);
}

void call_host(const HostCall& call, const Context&) { call(); }

}  // namespace

constexpr Kernel kStreamKernels[] = {
    kernel<Record, record>("record"),
    kernel<Wait, wait>("wait"),
    kernel<Copy, copy>("copy"),
    kernel<HostCall, call_host>("call_host"),
    {},
};

}  // namespace baton
