// Working memory that a thread keeps between kernels.
#pragma once

#include <vector>

#include "buffers.h"

namespace baton {

// Declare it `static thread_local`. It starts as zeros and then holds whatever was last written.
template <class T>
class Scratch {
public:
    T* take(int64_t count) {
        const size_t lines = ceil_div(count * sizeof(T), sizeof(CacheLine));
        if (lines_.size() < lines) lines_.resize(lines);
        return reinterpret_cast<T*>(lines_.data());
    }

private:
    struct alignas(64) CacheLine {
        char bytes[64];
    };
    std::vector<CacheLine> lines_;
};

}  // namespace baton
