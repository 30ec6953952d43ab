// Routing tokens to experts, and adding up what the experts give back.
#pragma once

#include <algorithm>
#include <limits>

#include "../runtime/pool.h"
#include "vector.h"

namespace baton::BATON_TIER {

struct Route {
    Routing routing;
    Activations logits;
    int64_t normalise;
    Count count;
};

// Leaves the token's experts in `choices`, in rising order, and their weights beside them.
inline void choose_experts(const Route& args, int64_t token) {
    const Reals logits = args.logits[token], weights = args.routing.weights[token];
    const Ints chosen = args.routing.choices[token];
    require(chosen.size <= logits.size, "a token takes more experts than there are");
    const auto rank = [&](int64_t expert) {
        return logits[expert] == logits[expert] ? logits[expert] : -std::numeric_limits<float>::infinity();
    };
    for (int64_t taken = 0; taken < chosen.size; ++taken) {
        int32_t best = -1;
        for (int32_t expert = 0; expert < logits.size; ++expert)
            if ((best < 0 || rank(expert) > rank(best)) && !std::count(chosen.data, chosen.data + taken, expert))
                best = expert;
        chosen[taken] = best;
    }
    const float highest = logits[chosen[0]];
    const auto mass = [&](int64_t expert) { return exp(splat(std::max(logits[expert] - highest, -80.f)))[0]; };
    std::sort(chosen.data, chosen.data + chosen.size);
    float total = 0;
    for (int64_t i = 0; i < (args.normalise ? chosen.size : logits.size); ++i)
        total += mass(args.normalise ? chosen[i] : i);
    for (int64_t i = 0; i < chosen.size; ++i) weights[i] = mass(chosen[i]) / total;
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
            store_some(x + i, load_some(x + i, width - i) + total, width - i);
        }
    });
}

}  // namespace baton::BATON_TIER
