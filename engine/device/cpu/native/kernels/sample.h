// Sampling by position, as reference/sampling.py defines it. A tile is one output.
#pragma once

#include "../runtime/pool.h"
#include "details.h"

namespace baton::BATON_TIER {

struct Sample {
    Samples out;
    Details details;
    Activations logits;
    Batch batch;
    Rows rows;
};

// Takes time in proportion to the history, not the vocabulary.
inline void apply_penalties(const Reals& scores, const Ints& tokens, int64_t position, const IntParams& ints,
                            const RealParams& reals) {
    static thread_local Scratch<int32_t> scratch;
    int32_t* tally = scratch.take(scores.size);  // 0 if unseen, else 1 + the times emitted; all zeros between calls
    const int64_t start = ints.repetition_start;
    require(start >= 0 && position <= tokens.size, "a position is out of range");
    for (int64_t at = start; at < position; ++at)
        require(tokens.data[at] >= 0 && tokens.data[at] < scores.size, "a token id is out of range");
    for (int64_t at = start; at < position; ++at) {
        int32_t& count = tally[tokens.data[at]];
        count = std::max(count, 1) + (at >= ints.prompt_length);
    }
    for (int64_t at = start; at < position; ++at) {
        int32_t& count = tally[tokens.data[at]];
        if (count == 0) continue;
        float& score = scores.data[tokens.data[at]];
        score = score > 0 ? score / reals.repetition_penalty : score * reals.repetition_penalty;
        if (count > 1) score -= float(count - 1) * reals.frequency_penalty + reals.presence_penalty;
        count = 0;
    }
}

// The logits themselves if nothing changes them, and otherwise a changed copy.
inline const float* processed(const Reals& logits, const Rows& rows, int64_t row, int64_t position) {
    const IntParams& ints = rows.ints[row];
    const RealParams& reals = rows.reals[row];
    const bool penalised = reals.repetition_penalty != 1 || reals.frequency_penalty != 0 || reals.presence_penalty != 0;
    const int64_t banned = position < ints.min_length ? ints.stop_count : 0;
    if (!penalised && ints.bias_count == 0 && banned == 0) return logits.data;

    static thread_local Scratch<float> scratch;
    const Reals scores{scratch.take(logits.size), logits.size};
    std::copy_n(logits.data, logits.size, scores.data);
    if (penalised) apply_penalties(scores, rows.tokens[row], position, ints, reals);
    for (int64_t i = 0; i < ints.bias_count; ++i) scores[rows.bias_ids[row][i]] += rows.bias_values[row][i];
    for (int64_t i = 0; i < banned; ++i) scores[rows.stop_ids[row][i]] = -kInfinity;
    return scores.data;
}

inline void sample_output(const Sample& args, int64_t output, Recorder& recorder) {
    const auto& [out, details, all_logits, batch, rows] = args;
    const int64_t index = batch.output_index[output];
    const int64_t row = batch.token_rows[index], position = int64_t(batch.positions[index]) + 1;
    const IntParams& ints = rows.ints[row];
    const RealParams& reals = rows.reals[row];
    const Reals logits = all_logits[output];
    const bool in_prompt = position < ints.prompt_length;

    Distribution distribution(in_prompt ? logits.data : processed(logits, rows, row, position), logits.size,
                              in_prompt ? 1 : reals.temperature);
    if (!distribution.valid()) {
        out.ids[output] = 0;
        out.logprobs[output] = std::numeric_limits<float>::quiet_NaN();
        return;
    }
    int32_t token;
    Rank cut = 0;
    if (in_prompt) {
        token = rows.tokens[row][position];
    } else if (reals.temperature == 0) {
        token = distribution.likeliest();
        cut = rank_of(0, token);
    } else {
        cut = distribution.cut(ints.top_k, reals.top_p, reals.min_p);
        token = distribution.draw(Noise(ints.noise_low, ints.noise_high, uint32_t(position)), cut);
    }
    out.ids[output] = token;
    out.logprobs[output] = distribution.logprob(token);

    const MaskMode mode = in_prompt ? MaskMode::kOff : ints.mask_mode;
    if (details.words.data && (mode != MaskMode::kOff || ints.probe_count > 0)) {
        const Support support = mode == MaskMode::kOff ? Support{} : distribution.support(cut);
        recorder.write(output, distribution, rows.probe_ids[row], ints.probe_count, mode, support, token);
    }

    const int64_t listed = std::min<int64_t>(ints.top_logprobs, logits.size);
    if (listed <= 0) return;
    const Candidate* top = distribution.ranked(listed);
    for (int64_t i = 0; i < listed; ++i) {
        out.top_ids[output][i] = token_at(top[i].rank);
        out.top_logprobs[output][i] = distribution.logprob(token_at(top[i].rank));
    }
}

inline void sample(const Sample& args, const Context& context) {
    Recorder recorder(args.details, args.logits.columns);
    context.pool.for_tiles(args.batch.output_count, [&](Tile tile) { sample_output(args, tile.index, recorder); });
}

}  // namespace baton::BATON_TIER
