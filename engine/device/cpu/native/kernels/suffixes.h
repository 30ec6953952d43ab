// The kernels of reference/suffixes.py. Ranks on different hosts must draft alike, so they call no host library.
#pragma once

#include <algorithm>
#include <functional>

#include "buffers.h"
#include "noise.h"

namespace baton::BATON_TIER {

struct Suffixes {
    static constexpr int kTables = 8, kGuesses = 8, kIdBits = 20, kIdMask = (1 << kIdBits) - 1, kCertain = 2047;
    static constexpr int kMostSeen = 16, kPlaces = 64, kLongestMatch = 32, kWindow = 1 << 16;

    struct Entry {
        uint32_t low, high;
        int32_t seen, guesses[kGuesses];
    };

    struct Place {
        Entry* entry;
        uint32_t low, high;

        bool holds_key() const { return entry->low == low && entry->high == high; }
    };

    Records<Entry> entries;
    Table<int32_t> scopes, tables, entry_weights;
    Ints match_weights;
    Table<float> trust;
    Reals floor;

    // All at once, so that their cache misses overlap.
    void locate(Place (&places)[kTables], const Ints& tokens, int64_t row, int64_t end) const {
        const uint32_t slots = uint32_t(entries.table.rows / kTables);
        require(slots > 0, "a table has no slots");
        for (int64_t table = 0; table < kTables; ++table) {
            const uint32_t first = scopes[row][2 * tables[table][0]], second = scopes[row][2 * tables[table][0] + 1];
            uint32_t low = 0, high = 0;
            for (uint32_t back = 0; back < std::min<int64_t>(tables[table][1], end); ++back) {
                const uint32_t token = tokens[end - 1 - back];
                low += Noise::scramble(Noise::scramble(token ^ first) + back + second);
                high += Noise::scramble(Noise::scramble(token ^ second) + back + first);
            }
            places[table] = {&entries[table * slots + low % slots], low, high};
            __builtin_prefetch(places[table].entry);
        }
    }
};

// A sum for each of a few tokens.
template <int kMost>
struct Tally {
    int32_t tokens[kMost], sums[kMost], size = 0;

    void add(int32_t token, int32_t amount) {
        if (amount <= 0) return;
        const int64_t at = std::find(tokens, tokens + size, token) - tokens;
        if (at == size) tokens[size] = token, sums[size++] = 0;
        sums[at] += amount;
    }

    void add_guesses(const Suffixes::Entry& entry, int32_t weight) {
        for (const int32_t word : entry.guesses) add(word & Suffixes::kIdMask, (word >> Suffixes::kIdBits) * weight);
    }
};

struct LearnSuffixes {
    Suffixes memory;
    Samples samples;
    Batch batch;
    Rows rows;
    Futures futures;
};

inline void learn_suffixes(const LearnSuffixes& args, const Context&) {
    constexpr int kGuesses = Suffixes::kGuesses;
    const auto& [memory, samples, batch, rows, futures] = args;
    for (int64_t output = 0; output < batch.output_count; ++output) {
        const int64_t index = batch.output_index[output], row = batch.token_rows[index];
        const int64_t end = batch.positions[index] + 1;
        const bool is_kept = rows.ints[row].prompt_length <= end && end <= futures.lengths[row];
        if (!is_kept || std::isnan(samples.logprobs[output])) continue;
        Suffixes::Place places[Suffixes::kTables];
        memory.locate(places, rows.tokens[row], row, end);
        int32_t shares[kGuesses];
        for (int i = 0; i < kGuesses; ++i)
            shares[i] = int32_t(exp(splat(samples.top_logprobs[output][i]))[0] * Suffixes::kCertain);
        for (const Suffixes::Place& place : places) {
            Suffixes::Entry& entry = *place.entry;
            if (!place.holds_key()) entry = {place.low, place.high, 0, {}};
            const int32_t seen = entry.seen = std::min(entry.seen + 1, Suffixes::kMostSeen);
            Tally<2 * kGuesses> tally;
            tally.add_guesses(entry, seen - 1);
            for (int i = 0; i < kGuesses; ++i) tally.add(samples.top_ids[output][i] & Suffixes::kIdMask, shares[i]);
            int32_t words[2 * kGuesses] = {};
            for (int i = 0; i < tally.size; ++i)
                if (tally.sums[i] >= seen) words[i] = tally.sums[i] / seen << Suffixes::kIdBits | tally.tokens[i];
            std::sort(words, words + 2 * kGuesses, std::greater<>());
            std::copy_n(words, kGuesses, entry.guesses);
        }
    }
}

struct DraftSuffixes {
    Suffixes memory;
    Rows rows;
    Spans spans;
    Futures futures;
    int64_t most;
};

struct Match {
    int32_t size, end;  // a size of 0 is none
};

using Matches = Match[Suffixes::kPlaces];

inline void find_matches(Matches& best, const Ints& tokens, int32_t end) {
    const int32_t last = tokens[end - 1], *text = tokens.data;
    for (int32_t at = end - 1; at >= std::max(1, end - Suffixes::kWindow); --at) {
        if (text[at - 1] != last) continue;
        Match& rival = best[at % Suffixes::kPlaces];
        const int32_t longest = std::min(Suffixes::kLongestMatch, at);
        if (rival.size >= longest) continue;
        int32_t size = 1;
        while (size < longest && text[at - 1 - size] == text[end - 1 - size]) ++size;
        if (size > rival.size) rival = {size, at};
    }
}

struct Guess {
    int32_t token;  // -1 is none
    double chance;
};

inline Guess guess(const Suffixes& memory, const Rows& rows, int64_t row, int32_t end, const Matches& matches) {
    constexpr double kSharpness = 1.4, kWidestLead = 4;
    Suffixes::Place places[Suffixes::kTables];
    memory.locate(places, rows.tokens[row], row, end);
    Tally<Suffixes::kPlaces + Suffixes::kTables * Suffixes::kGuesses> votes;
    double evidence = memory.match_weights[0];
    for (const Match& match : matches) {
        if (match.size == 0) continue;
        evidence += memory.match_weights[match.size];
        votes.add(rows.tokens[row][match.end], memory.match_weights[match.size] * Suffixes::kCertain);
    }
    for (int table = 0; table < Suffixes::kTables; ++table) {
        if (!places[table].holds_key()) continue;
        const int32_t weight = memory.entry_weights[table][places[table].entry->seen];
        evidence += weight;
        votes.add_guesses(*places[table].entry, weight);
    }
    const bool draws = rows.reals[row].temperature != 0;
    const Noise noise(rows.ints[row].noise_low, rows.ints[row].noise_high, uint32_t(end));
    int32_t winner = -1;
    double best = -kInfinity, second = -kInfinity, its_share = 0, its_noise = 0;
    for (int i = 0; i < votes.size; ++i) {
        const double luck = draws ? noise.of(votes.tokens[i]) : 0;
        const double share = votes.sums[i] / (evidence * Suffixes::kCertain);
        const double score = kSharpness * logarithm(share) + luck;
        second = std::max(second, std::min(score, best));
        if (score > best || (score == best && votes.tokens[i] < winner))
            best = score, winner = votes.tokens[i], its_share = share, its_noise = luck;
    }
    if (winner < 0) return {-1, 0};
    const double lead = std::min(best - second, kWidestLead);
    const double signs[] = {1, logarithm(evidence), logarithm(its_share), logarithm(1 - its_share), its_noise, lead};
    double log_odds = 0;
    for (size_t i = 0; i < std::size(signs); ++i) log_odds += memory.trust[draws][i] * signs[i];
    const double lesser_odds = exp(splat(float(-std::abs(log_odds))))[0];
    return {winner, (log_odds < 0 ? lesser_odds : 1) / (1 + lesser_odds)};
}

inline void draft_suffixes(const DraftSuffixes& args, const Context&) {
    const auto& [memory, rows, spans, futures, most] = args;
    for (int64_t i = 0; i < spans.count; ++i) {
        const Span& span = spans.table[i];
        if (!span.samples) continue;
        const Ints tokens = rows.tokens[span.row];
        Matches matches = {};
        find_matches(matches, tokens, span.end);
        double chance = 1;
        for (int32_t end = span.end; end < span.end + most; ++end) {
            const Guess next = guess(memory, rows, span.row, end, matches);
            chance *= next.chance;
            if (next.token < 0 || !(chance >= memory.floor[0])) break;
            tokens[end] = next.token;
            futures.ends[span.row] = end + 1;
            for (Match& match : matches) {
                const bool goes_on = match.size > 0 && tokens[match.end] == next.token;
                match = goes_on ? Match{std::min(match.size + 1, Suffixes::kLongestMatch), match.end + 1} : Match{};
            }
        }
    }
}

}  // namespace baton::BATON_TIER
