// What a kernel is to the runtime: a function of one struct of 8-byte fields, which Python lays out.
#pragma once

#include <cstdint>
#include <new>

namespace baton {

class Pool;
class Stream;

// Thrown by a kernel. The host hears of it when it next waits for an event.
struct Failure {
    const char* problem;
};

inline void require(bool holds, const char* problem) {
    if (__builtin_expect(!holds, 0)) throw Failure{problem};
}

template <class Work>
const char* problem_in(const Work& work) {
    try {
        work();
    } catch (const Failure& failure) {
        return failure.problem;
    } catch (const std::bad_alloc&) {
        return "out of memory";
    }
    return nullptr;
}

struct Call;

struct Context {
    Stream& stream;
    Pool& pool;  // only for kernels on the forward stream
    const Call *call, *end;

    // The arguments of this kernel's next call in the graph, or null.
    const void* next_arguments() const;
};

struct Kernel {
    const char* name;  // null ends a table
    int64_t argument_bytes;
    void (*run)(const void* arguments, const Context&);
};

template <class Arguments, void (*function)(const Arguments&, const Context&)>
constexpr Kernel kernel(const char* name) {
    static_assert(sizeof(Arguments) % 8 == 0);
    return {name, sizeof(Arguments), [](const void* arguments, const Context& context) {
                function(*static_cast<const Arguments*>(arguments), context);
            }};
}

// A graph is calls laid end to end, each followed by its arguments.
struct Call {
    const Kernel* kernel;

    const void* arguments() const { return this + 1; }
    const Call* next() const { return this + 1 + kernel->argument_bytes / sizeof(Call); }
};

inline const void* Context::next_arguments() const {
    for (const Call* later = call->next(); later != end; later = later->next())
        if (later->kernel == call->kernel) return later->arguments();
    return nullptr;
}

}  // namespace baton
