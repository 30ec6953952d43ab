// Everything that Python calls. library.py declares the same functions.
#include <memory>
#include <system_error>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "kernels/panels.h"
#include "kernels/tables.h"
#include "runtime/stream.h"

using namespace baton;

namespace {

struct Runtime {
    Pool pool;
    Stream streams[3] = {{pool, true}, {pool, false}, {pool, false}};

    Runtime(int threads, const BusyFlags& busy_flags) : pool(threads, busy_flags) {}
};

// Null if this CPU cannot run the tier.
const Kernel* tier_kernels(const std::string& tier) {
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;  // Clang 14's builtin does not know F16C, which a hypervisor can hide
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    static const bool has_bf16 =
        has_avx512 && __builtin_cpu_supports("avx512bf16") && avx512_bf16::adds_pairs_as_defined();
    if (tier == "avx512_bf16" && has_bf16) return avx512_bf16::kKernels;
    if (tier == "avx512" && has_avx512) return avx512::kKernels;
    if (tier == "avx2" && has_avx2) return avx2::kKernels;
#endif
    return tier == "portable" ? portable::kKernels : nullptr;
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* baton_fingerprint() { return BATON_FINGERPRINT; }

EXPORT bool baton_has_tier(const char* tier) { return tier_kernels(tier) != nullptr; }

// Null unless the name and the size of the arguments both match.
EXPORT const Kernel* baton_find_kernel(const char* tier, const char* name, int64_t argument_bytes) {
    for (const Kernel* table : {tier_kernels(tier), kBookkeepingKernels, kStreamKernels, kExchangeKernels})
        if (const Kernel* found = kernel_named(table, name); found && found->argument_bytes == argument_bytes)
            return found;
    return nullptr;
}

EXPORT int64_t baton_packed_bytes(int64_t outputs, int64_t inputs, bool gated, bool quantized) {
    const Matrix matrix{nullptr, outputs, inputs, gated, quantized};
    return matrix.panels() * matrix.panel_bytes();
}

EXPORT void baton_pack(char* packed, const Bf16* source, int64_t first_row, int64_t rows, int64_t inputs, bool gated,
                       bool quantized, bool is_up) {
    pack_rows({packed, first_row + rows, inputs, gated, quantized}, source, first_row, is_up);
}

// Null if the threads cannot be started.
EXPORT Runtime* baton_open(int threads, int cores, BusyFlags::Flag* flags, int slots) {
    auto runtime = std::make_unique<Runtime>(threads, BusyFlags(flags, slots, cores));
    try {
        runtime->pool.start();
        for (Stream& stream : runtime->streams) stream.start();
    } catch (const std::system_error&) {
        return nullptr;
    }
    return runtime.release();
}

EXPORT void baton_close(Runtime* runtime) {
    for (Stream& stream : runtime->streams) stream.close();
    runtime->pool.close();
}

EXPORT void baton_free(Runtime* runtime) { delete runtime; }

EXPORT int baton_share(Runtime* runtime) { return runtime->pool.last_share(); }

EXPORT bool baton_shares_cores(Runtime* runtime) { return runtime->pool.busy_flags().has_others(); }

EXPORT int64_t baton_progress(Runtime* runtime) {
    int64_t kernels = 0;
    for (const Stream& stream : runtime->streams) kernels += stream.finished_kernels();
    return kernels;
}

EXPORT const char* baton_failure(Runtime* runtime) {
    for (const Stream& stream : runtime->streams)
        if (const char* failure = stream.failure()) return failure;
    return nullptr;
}

EXPORT Stream* baton_stream(Runtime* runtime, int index) { return &runtime->streams[index]; }

// Returns how many of the stream's graphs have finished.
EXPORT int64_t baton_submit(Stream* stream, const Call* graph, int64_t bytes) {
    stream->submit(graph, graph + bytes / sizeof(Call));
    return stream->finished_graphs();
}

EXPORT const KernelTime* baton_take_kernel_times(Stream* stream, int64_t* count) {
    const std::vector<KernelTime>& times = stream->take_kernel_times();
    *count = times.size();
    return times.data();
}

EXPORT bool baton_wait(Stream* stream, const EventTime* event, double seconds) {
    return stream->wait_from_host(*event, Nanoseconds(seconds * 1e9));
}
