// One output's distribution over the vocabulary, and selection from it without sorting.
#pragma once

#include "noise.h"
#include "scratch.h"

namespace baton::BATON_TIER {

// Orders tokens by falling score, then by rising id. Scores are at most 0, so their magnitudes' bits will do.
using Rank = uint64_t;

inline Rank rank_of(float score, uint32_t token) { return Rank(bit_cast<uint32_t>(score) & 0x7FFFFFFF) << 32 | token; }
inline int32_t token_at(Rank rank) { return int32_t(uint32_t(rank)); }
inline float score_at(Rank rank) { return -bit_cast<float>(uint32_t(rank >> 32)); }
inline Rank last_rank_with(float score) { return rank_of(score, 0xFFFFFFFF); }

// Probability relative to the likeliest token, as an integer, whose sums are the same in any order.
constexpr float kUnitMass = 0x1p40f;

struct Candidate {
    Rank rank;
    uint64_t weight;
};

// Radix selection: the first rank at which the running weight reaches `goal`, or the last. Overwrites `candidates`.
inline Rank rank_reaching(Candidate* candidates, int64_t count, uint64_t goal) {
    constexpr int kBits = 9;
    while (count > 1) {
        Rank low = ~Rank(0), high = 0;
        for (int64_t i = 0; i < count; ++i)
            low = std::min(low, candidates[i].rank), high = std::max(high, candidates[i].rank);
        const int shift = std::max(0, 64 - __builtin_clzll(high - low) - kBits);
        uint64_t weights[1 << kBits] = {};
        for (int64_t i = 0; i < count; ++i) weights[(candidates[i].rank - low) >> shift] += candidates[i].weight;
        uint64_t bucket = 0;
        for (; bucket < (high - low) >> shift && weights[bucket] < goal; ++bucket) goal -= weights[bucket];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; ++i) {
            const Candidate each = candidates[i];
            candidates[kept] = each;
            kept += (each.rank - low) >> shift == bucket;
        }
        count = kept;
    }
    return candidates[0].rank;
}

// The tokens that one is drawn from, by rising id.
struct Support {
    const Candidate* members;
    int64_t size;
    double log_mass;

    int32_t token(int64_t index) const { return token_at(members[index].rank); }
};

// Scores are (logit - peak) / temperature. They live in the thread's scratch, so a thread has one at a time.
// Each strip of tokens keeps its best score, which lets most searches skip most strips.
class Distribution {
public:
    Distribution(const float* logits, int64_t vocab, float temperature)
        : vocab_(vocab), strips_(ceil_div(vocab, kStrip)) {
        static thread_local Scratch<float> score_scratch;
        static thread_local Scratch<Candidate> candidate_scratch;
        scores_ = score_scratch.take(strips_ * (kStrip + 1));
        strip_peaks_ = scores_ + strips_ * kStrip;
        candidates_ = candidate_scratch.take(vocab);
        const float peak = find_peaks(logits);
        if (!std::isfinite(peak)) return;
        if (temperature == 0 || temperature == 1) fill(logits, [=](auto logit) { return logit - peak; });
        else fill(logits, [=](auto logit) { return (logit - peak) / temperature; });
        if (valid()) log_total_ = logarithm(total_);
    }

    // False if a logit is NaN or +inf, or none is finite.
    bool valid() const { return total_ >= 1; }

    float logprob(int64_t token) const { return float(score_of(token) - log_total_); }
    float logprob(int64_t token, const Support& within) const { return float(score_of(token) - within.log_mass); }

    int32_t likeliest() const {
        const float* strip = scores_ + (std::find(strip_peaks_, strip_peaks_ + strips_, 0.f) - strip_peaks_) * kStrip;
        return int32_t(std::find(strip, strip + kStrip, 0.f) - scores_);
    }

    // The `count` likeliest tokens in order, valid until the next selection. 1 <= count <= vocab.
    const Candidate* ranked(int64_t count) {
        collect(top_k_cut(count));
        std::sort(candidates_, candidates_ + count, [](Candidate a, Candidate b) { return a.rank < b.rank; });
        return candidates_;
    }

    // The last rank that survives top-k, then top-p of what is left, then min-p.
    Rank cut(int64_t top_k, float top_p, float min_p) {
        const bool has_top_k = top_k > 0 && top_k < vocab_;
        const Rank min_p_cut = last_rank_with(min_p > 0 ? std::min(0.f, float(logarithm(min_p))) : -kInfinity);
        const Rank k_cut = has_top_k ? top_k_cut(top_k) : min_p_cut;
        if (!(top_p < 1)) return std::min(k_cut, min_p_cut);
        // Tokens below this floor hold less than the mass that top-p leaves out, even all together.
        const float floor = std::min(0.f, float(logarithm((1 - double(top_p)) * total_ / double(vocab_))) - 0.01f);
        const int64_t count = collect(has_top_k ? k_cut : std::min(min_p_cut, last_rank_with(floor)));
        const uint64_t collected = weigh_by_mass(count);
        const double mass = has_top_k ? double(collected) : total_ * kUnitMass;
        const uint64_t goal = uint64_t(std::max(1.0, std::ceil(top_p * mass)));
        return std::min(rank_reaching(candidates_, count, goal), min_p_cut);
    }

    // The ranks up to `cut` whose scores are finite, valid until the next selection.
    Support support(Rank cut) {
        const int64_t size = collect(std::min(cut, last_rank_with(std::numeric_limits<float>::lowest())));
        return {candidates_, size, logarithm(double(weigh_by_mass(size)) / kUnitMass)};
    }

    // argmax(score + noise) over the ranks up to `cut`.
    int32_t draw(const Noise& noise, Rank cut) const {
        int32_t winner = likeliest();
        float best = noise.of(winner);
        for (int64_t strip = 0; strip < strips_; ++strip) {
            if (strip_peaks_[strip] < score_at(cut)) continue;
            for (int64_t first = strip * kStrip; first < (strip + 1) * kStrip; first += kLanes) {
                const Floats scores = load(scores_ + first);
                uint32_t lanes = lanes_at_least(scores + noise.at_most(first), splat(best));
                for (; lanes != 0; lanes &= lanes - 1) {
                    const int32_t token = int32_t(first) + __builtin_ctz(lanes);
                    if (rank_of(scores_[token], token) > cut) continue;
                    const float value = scores_[token] + noise.of(token);
                    if (value > best || (value == best && token < winner)) best = value, winner = token;
                }
            }
        }
        return winner;
    }

private:
    static constexpr int kStrip = 256;

    float score_of(int64_t token) const {
        require(token >= 0 && token < vocab_, "a token id is out of range");
        return scores_[token];
    }

    // May pass over a NaN, which then shows in the total.
    float find_peaks(const float* logits) {
        float peak = -kInfinity;
        for (int64_t strip = 0; strip < strips_; ++strip) {
            Floats peaks = splat(-kInfinity);
            const int64_t end = std::min(vocab_, (strip + 1) * kStrip);
            for (int64_t i = strip * kStrip; i < end; i += kLanes)
                peaks = max(load_some(logits + i, end - i, -kInfinity), peaks);
            strip_peaks_[strip] = max_of_lanes(peaks);
            peak = std::max(peak, strip_peaks_[strip]);
        }
        return peak;
    }

    template <class ToScore>
    void fill(const float* logits, ToScore to_score) {
        float* const scores = scores_;
        const int64_t vocab = vocab_;
        for (int64_t strip = 0; strip < strips_; ++strip) {
            // A longer sum in fp32 would lose small masses beside a large one.
            total_ += sum_over(strip * kStrip, (strip + 1) * kStrip, [=](int64_t i, Floats masses) {
                const Floats score = to_score(load_some(logits + i, vocab - i, -kInfinity));
                store(scores + i, score);
                return masses + exp(score);
            });
            strip_peaks_[strip] = to_score(strip_peaks_[strip]);
        }
    }

    // Makes candidates, of weight 1, of the ranks up to `cut`.
    int64_t collect(Rank cut) {
        const float floor = score_at(cut);
        Candidate* next = candidates_;
        for (int64_t strip = 0; strip < strips_; ++strip) {
            if (strip_peaks_[strip] < floor) continue;
            for (int64_t first = strip * kStrip; first < (strip + 1) * kStrip; first += kLanes) {
                uint32_t lanes = lanes_at_least(load(scores_ + first), splat(floor));
                for (; lanes != 0; lanes &= lanes - 1) {
                    const int64_t token = first + __builtin_ctz(lanes);
                    const Rank rank = rank_of(scores_[token], uint32_t(token));
                    if (rank <= cut && token < vocab_) *next++ = {rank, 1};
                }
            }
        }
        return next - candidates_;
    }

    uint64_t weigh_by_mass(int64_t count) {
        uint64_t total = 0;
        for (int64_t first = 0; first < count; first += kLanes) {
            const int64_t lanes = std::min<int64_t>(kLanes, count - first);
            float values[kLanes] = {};
            for (int64_t i = 0; i < lanes; ++i) values[i] = score_at(candidates_[first + i].rank);
            store(values, exp(load(values)) * kUnitMass);
            for (int64_t i = 0; i < lanes; ++i) total += candidates_[first + i].weight = int64_t(values[i]);
        }
        return total;
    }

    // The k-th rank. The k best strips hold k tokens at least as good as the worst of their peaks.
    Rank top_k_cut(int64_t k) {
        float floor = -kInfinity;
        if (k <= strips_) {
            for (int64_t strip = 0; strip < strips_; ++strip)
                candidates_[strip] = {rank_of(strip_peaks_[strip], strip), 1};
            floor = score_at(rank_reaching(candidates_, strips_, k));
        }
        return rank_reaching(candidates_, collect(last_rank_with(floor)), k);
    }

    const int64_t vocab_, strips_;
    float *scores_, *strip_peaks_;
    Candidate* candidates_;
    double total_ = 0, log_total_ = 0;
};

}  // namespace baton::BATON_TIER
