// Routing tokens to experts, and adding up what the experts give back.
#pragma once

#include <algorithm>
#include <numeric>

#include "../runtime/pool.h"
#include "activation.h"
#include "scratch.h"

namespace baton::BATON_TIER {

struct Route {
    Routing routing;
    Activations logits;
    int64_t normalise;
    Count count;
    Scoring scoring;
};

inline float as_rank(float value) { return value == value ? value : -kInfinity; }

// The index of the highest rank, the first of equals. It becomes NaN, which is never taken again.
inline int32_t take_highest(float* ranks, int64_t size) {
    int32_t best = 0;
    while (ranks[best] != ranks[best]) ++best;
    float highest = ranks[best];
    for (int32_t i = best + 1; i < size; ++i)
        if (ranks[i] > highest) highest = ranks[best = i];
    ranks[best] = std::numeric_limits<float>::quiet_NaN();
    return best;
}

inline void drop_groups(float* ranks, int64_t experts, const Scoring& scoring, float* group_ranks) {
    const int64_t size = experts / scoring.groups;
    for (int64_t group = 0; group < scoring.groups; ++group) {
        float best[2] = {};
        std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, best, best + 2, std::greater<>());
        group_ranks[group] = as_rank(best[0] + best[1]);
    }
    for (int64_t kept = 0; kept < scoring.kept_groups; ++kept) take_highest(group_ranks, scoring.groups);
    for (int64_t group = 0; group < scoring.groups; ++group)
        if (group_ranks[group] == group_ranks[group]) std::fill_n(ranks + group * size, size, -kInfinity);
}

// Leaves the token's experts in `choices`, in rising order, and their weights beside them.
inline void choose_experts(const Route& args, int64_t token) {
    const Scoring& scoring = args.scoring;
    const Reals logits = args.logits[token], weights = args.routing.weights[token];
    const Ints chosen = args.routing.choices[token];
    const int64_t experts = logits.size, padded = round_up(experts, kLanes);
    require(chosen.size <= experts, "a token takes more experts than there are");
    static thread_local Scratch<float> scratch;
    float *scores = scratch.take(2 * padded + scoring.groups), *ranks = scores + padded;

    for (int64_t i = 0; i < experts; i += kLanes) {
        Floats rank = load_some(logits.data + i, experts - i);
        if (scoring.sigmoid) store(scores + i, rank = times_sigmoid(splat(1), rank));
        if (scoring.bias.data != nullptr) rank += load_some(scoring.bias.data + i, experts - i);
        store(ranks + i, rank == rank ? rank : splat(-kInfinity));
    }
    if (scoring.kept_groups < scoring.groups) drop_groups(ranks, experts, scoring, ranks + padded);
    for (int64_t i = 0; i < chosen.size; ++i) chosen[i] = take_highest(ranks, experts);
    if (!scoring.sigmoid)
        for (int64_t i = 0; i < experts; i += kLanes)
            store(scores + i, exp(max(splat(-80), load_some(logits.data + i, experts - i) - logits[chosen[0]])));
    std::sort(chosen.data, chosen.data + chosen.size);

    float total = 0;
    if (args.normalise) for (int64_t i = 0; i < chosen.size; ++i) total += scores[chosen[i]];
    else total = scoring.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.f);
    total += 1e-20f;  // sigmoids may all be 0; a softmax's total is at least 1, and does not change
    for (int64_t i = 0; i < chosen.size; ++i) {
        weights[i] = scores[chosen[i]] / total * float(scoring.scale);
        if (scoring.expert_scales.data != nullptr) weights[i] *= scoring.expert_scales[chosen[i]];
    }
}

inline void route(const Route& args, const Context& context) {
    const auto& [tokens, slots, counts, offsets, choices, weights] = args.routing;
    const int64_t live = args.count;
    context.pool.for_rows(live, args.logits.columns * choices.columns, [&](int64_t token) { choose_experts(args, token); });
    std::fill_n(counts.data, counts.size, 0);
    for (int64_t token = 0; token < live; ++token)
        for (int64_t i = 0; i < choices.columns; ++i) ++counts[choices[token][i]];
    offsets[0] = 0;
    for (int64_t expert = 0; expert < counts.size; ++expert) offsets[expert + 1] = offsets[expert] + counts[expert];
    std::fill_n(counts.data, counts.size, 0);
    for (int64_t token = 0; token < live; ++token) {
        for (int64_t i = 0; i < choices.columns; ++i) {
            const int32_t expert = choices[token][i], place = counts[expert]++;
            tokens[expert][place] = int32_t(token);
            choices[token][i] = slots[expert][place] = offsets[expert] + place;
        }
    }
}

struct Combine {
    Activations x, expert_outputs;
    Routing routing;
    Count count;
    int64_t add;
};

inline void combine(const Combine& args, const Context& context) {
    const int64_t width = args.x.columns;
    context.pool.for_rows(args.count, width * args.routing.choices.columns, [&](int64_t token) {
        const Ints slots = args.routing.choices[token];
        const Reals weights = args.routing.weights[token];
        float* x = args.x[token].data;
        for (int64_t i = 0; i < width; i += kLanes) {
            Floats total{};
            for (int64_t choice = 0; choice < slots.size; ++choice)
                total += load_some(args.expert_outputs[slots[choice]].data + i, width - i) * weights[choice];
            store_some(x + i, args.add ? load_some(x + i, width - i) + total : total, width - i);
        }
    });
}

}  // namespace baton::BATON_TIER
