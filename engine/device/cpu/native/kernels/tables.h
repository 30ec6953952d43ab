// The tables in which kernels are found by name.
#pragma once

#include "../runtime/kernel.h"

namespace baton {

extern const Kernel kBookkeepingKernels[];

namespace portable { extern const Kernel kKernels[]; }
namespace avx2 { extern const Kernel kKernels[]; }
namespace avx512 { extern const Kernel kKernels[]; }
namespace avx512_bf16 { extern const Kernel kKernels[]; }

}  // namespace baton
