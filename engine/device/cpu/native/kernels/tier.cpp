// The floating-point kernels. This file is compiled once per tier, with BATON_TIER as its namespace.
#include "attention.h"
#include "experts.h"
#include "heads.h"
#include "indexer.h"
#include "latent.h"
#include "linear.h"
#include "recurrence.h"
#include "rotate.h"
#include "routing.h"
#include "rows.h"
#include "sample.h"
#include "suffixes.h"
#include "tables.h"

namespace baton::BATON_TIER {

// A processor whose bf16 instruction rounded in another way could not share a fleet, so it runs the tier before.
bool adds_pairs_as_defined() {
    volatile uint32_t seed = 1;  // or the compiler might do the sums
    const auto random = [&] { return seed = seed * 1664525 + 1013904223, Bf16((seed >> 16 & 0x8FFF) + 0x3800); };
    Floats sums[1][1] = {};
    float expected[kLanes] = {};
    for (int step = 0; step < 256; ++step) {
        const float x[] = {widen(random()), widen(random())};
        Operand operands[kLanes];
        store_operands(operands, load_some(x, 2));
        Words pairs[1] = {};
        for (int lane = 0; lane < kLanes; ++lane) {
            const Bf16 low = random(), high = random();
            pairs[0][lane] = low | Pair(high) << 16;
            expected[lane] = expected[lane] + widen(high) * x[1] + widen(low) * x[0];
        }
        add_products(sums, pairs, operands, 0);
        if (std::memcmp(sums, expected, sizeof expected) != 0) return false;
    }
    return true;
}

constexpr Kernel kKernels[] = {
    kernel<Embed, embed>("embed"),
    kernel<RmsNorm, rms_norm>("rms_norm"),
    kernel<Linear, linear>("linear"),
    kernel<AddLowRank, add_low_rank>("add_low_rank"),
    kernel<Multiply, multiply>("multiply"),
    kernel<RotateAndStore, rotate_and_store>("rotate_and_store"),
    kernel<Attend, attend>("attend"),
    kernel<Recur, recur>("recur"),
    kernel<GroupNorm, group_norm>("group_norm"),
    kernel<LayerNorm, layer_norm>("layer_norm"),
    kernel<Rotate, rotate>("rotate"),
    kernel<LinearByHead, linear_by_head>("linear_by_head"),
    kernel<SelectPositions, select_positions>("select_positions"),
    kernel<AttendLatent, attend_latent>("attend_latent"),
    kernel<Gather, gather>("gather"),
    kernel<Gather, scatter>("scatter"),
    kernel<Spread, spread>("spread"),
    kernel<Hidden, store_hidden>("store_hidden"),
    kernel<Hidden, load_previous_hidden>("load_previous_hidden"),
    kernel<Route, route>("route"),
    kernel<RunExperts, run_experts>("run_experts"),
    kernel<Combine, combine>("combine"),
    kernel<Restrict, restrict>("restrict"),
    kernel<Sample, sample>("sample"),
    kernel<LearnSuffixes, learn_suffixes>("learn_suffixes"),
    kernel<DraftSuffixes, draft_suffixes>("draft_suffixes"),
    {},
};

}  // namespace baton::BATON_TIER
