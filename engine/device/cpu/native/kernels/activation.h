// The functions that are applied to one number at a time, all made from `exp`. Each keeps NaN.
#pragma once

#include "vector.h"

namespace baton::BATON_TIER {

INLINE Floats at_most(float limit, Floats x) { return x > limit ? splat(limit) : x; }

// y * sigmoid(x)
INLINE Floats times_sigmoid(Floats y, Floats x) {
    return y / (1.f + exp(-max(splat(-88.f), x)));
}

INLINE Floats tanh(Floats x) {
    const Floats size = max(-x, x), square = x * x, decay = exp(size * -2.f);
    const Floats far = (1.f - decay) / (1.f + decay);  // near 0 it would lose its leading digits
    Floats series = splat(62.f / 2835);
    constexpr float kTerms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
    UNROLL for (int i = 0; i < 4; ++i) series = fma(series, square, splat(kTerms[i]));
    return size < 0.25f ? x * series : x < 0.f ? -far : far;
}

// log(1 + exp(x)), with log(1 + t) as 2 atanh(t / (2 + t)), which keeps the digits of a small t.
INLINE Floats softplus(Floats x) {
    const Floats tail = exp(-max(-x, x)), ratio = tail / (2.f + tail);
    Floats series{};
    UNROLL for (int power = 15; power > 0; power -= 2) series = fma(series, ratio * ratio, splat(2.f / float(power)));
    return fma(ratio, series, max(Floats{}, x));
}

INLINE Floats capped(Floats x, float cap) { return tanh(x / cap) * cap; }

// An Activation, ready for a loop.
class Gate {
public:
    INLINE explicit Gate(const Activation& each)
        : slope_(float(each.slope)), cubic_(float(each.cubic)), limit_(float(each.limit)), shift_(float(each.shift)),
          curve_(each.curve),
          is_silu_(curve_ == Curve::kSwish && slope_ == 1 && cubic_ == 0 && limit_ == kInfinity && shift_ == 0) {}

    INLINE Floats operator()(Floats gate, Floats up) const {
        if (__builtin_expect(is_silu_, 1)) return times_sigmoid(gate, gate) * up;
        if (curve_ == Curve::kSigmoid) return times_sigmoid(up, gate);
        if (curve_ == Curve::kSquaredRelu) return gate < 0.f ? Floats{} : gate * gate;
        gate = at_most(limit_, gate), up = max(splat(-limit_), at_most(limit_, up));
        return times_sigmoid(gate, gate * (slope_ + cubic_ * gate * gate)) * (up + shift_);
    }

private:
    const float slope_, cubic_, limit_, shift_;
    const Curve curve_;
    const bool is_silu_;
};

}  // namespace baton::BATON_TIER
