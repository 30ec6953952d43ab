// The Gumbel noise of reference/sampling.py.
#pragma once

#include <cmath>

#include "vector.h"

namespace baton::BATON_TIER {

// For a finite x > 0. The C library's logarithm may differ between hosts in its last bit.
inline double logarithm(double x) {
    int twos;
    double fraction = std::frexp(x, &twos);
    if (fraction < 0.7071067811865476) fraction *= 2, --twos;
    const double z = (fraction - 1) / (fraction + 1);
    double series = 0;
    UNROLL for (int odd = 19; odd > 0; odd -= 2) series = series * (z * z) + 1.0 / odd;
    return twos * 0.6931471805599453 + 2 * z * series;
}

class Noise {
public:
    Noise(uint32_t low, uint32_t high, uint32_t position)
        : first_(scramble(scramble(position ^ low) + high)),
          second_(scramble(scramble(position ^ high) + first_) ^ low) {}

    float of(uint32_t token) const {
        const float uniform = std::min((float(bits(token)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        return float(-logarithm(-logarithm(1 - double(uniform))));
    }

    // A cheap bound from above, for the tokens from `first_token` on. It rules out nearly all of them.
    // The noise is at most -ln(uniform), and a float's bits, read as an integer, bound its logarithm from below.
    Floats at_most(uint32_t first_token) const {
        const Words drawn = bits((Words)lane_numbers() + first_token);
        const Floats scaled_uniform = __builtin_convertvector((Integers)(drawn >> 1), Floats);  // times 2^31
        const Floats biased_log = __builtin_convertvector((Integers)scaled_uniform, Floats);
        constexpr float kLn2 = 0.69314718f, kSlack = 0.01f;
        return fma(biased_log, splat(-kLn2 * 0x1p-23f), splat((127 + 31) * kLn2 + kSlack));
    }

    template <class Bits>
    static Bits scramble(Bits x) {
        x = (x ^ x >> 16) * 0x7FEB352Du;
        x = (x ^ x >> 15) * 0x846CA68Bu;
        return x ^ x >> 16;
    }

private:
    template <class Bits>
    Bits bits(Bits token) const {
        return scramble(scramble(token ^ first_) + second_);
    }

    const uint32_t first_, second_;
};

}  // namespace baton::BATON_TIER
