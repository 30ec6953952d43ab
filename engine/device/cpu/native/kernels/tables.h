// The tables in which kernels are found by name.
#pragma once

#include <cstring>

#include "../runtime/kernel.h"

namespace baton {

extern const Kernel kBookkeepingKernels[];

namespace portable { extern const Kernel kKernels[]; }
namespace avx2 { extern const Kernel kKernels[]; }
namespace avx512 { extern const Kernel kKernels[]; }
namespace avx512_bf16 { extern const Kernel kKernels[]; bool adds_pairs_as_defined(); }

inline const Kernel* kernel_named(const Kernel* table, const char* name) {
    for (; table != nullptr && table->name != nullptr; ++table)
        if (std::strcmp(table->name, name) == 0) return table;
    return nullptr;
}

}  // namespace baton
