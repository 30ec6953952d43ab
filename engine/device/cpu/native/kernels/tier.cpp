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
#include "tables.h"

namespace baton::BATON_TIER {

constexpr Kernel kKernels[] = {
    kernel<Embed, embed>("embed"),
    kernel<RmsNorm, rms_norm>("rms_norm"),
    kernel<Linear, linear>("linear"),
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
    {},
};

}  // namespace baton::BATON_TIER
