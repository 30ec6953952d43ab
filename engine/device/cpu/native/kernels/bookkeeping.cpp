// The integer kernels of reference/bookkeeping.py. They need no vector instructions.
#include <algorithm>

#include "buffers.h"
#include "tables.h"

namespace baton {
namespace {

struct Resolve {
    Spans spans;
    Futures futures;
};

void resolve(const Resolve& args, const Context&) {
    const auto& [spans, futures] = args;
    for (int64_t i = 0; i < spans.count; ++i) {
        Span& span = spans.table[i];
        spans.confidence[i] = 0;
        if (!span.future) continue;
        int32_t length = futures.lengths[span.row];
        int32_t count = std::min(span.end, futures.ends[span.row] - length);
        futures.lengths[span.row] = 0;
        if (length <= 0 || count <= 0) {
            ++futures.missed[0];
            length = count = span.samples = 0;
        }
        span.begin = length;
        span.end = length + count;
        span.outputs = count;
    }
}

struct Layout {
    Batch batch;
    Spans spans;
    Table<int32_t> row_tokens;
};

void layout(const Layout& args, const Context&) {
    const auto& [batch, spans, row_tokens] = args;
    int32_t tokens = 0, outputs = 0;
    for (int64_t i = 0; i < spans.count; ++i) {
        Span& span = spans.table[i];
        span.offset = tokens;
        for (int32_t position = span.begin; position < span.end; ++position, ++tokens) {
            batch.token_rows[tokens] = span.row;
            batch.positions[tokens] = position;
            batch.token_ids[tokens] = row_tokens[span.row][position];
            if (position >= span.end - span.outputs) batch.output_index[outputs++] = tokens;
        }
        span.pick = outputs - 1;
    }
    batch.token_count.set(tokens);
    batch.output_count.set(outputs);
}

struct Publish {
    Table<int32_t> counts;
    Samples samples;
    Spans spans;
    Table<int32_t> row_tokens;
    Futures futures;
};

void publish(const Publish& args, const Context&) {
    const auto& [counts, samples, spans, row_tokens, futures] = args;
    for (int64_t i = 0; i < spans.count; ++i) {
        Span& span = spans.table[i];
        counts[i][0] = span.outputs;
        counts[i][1] = 0;
        if (!span.samples) continue;
        const int32_t unchecked = span.future ? span.outputs - 1 : 0;
        int32_t pick = span.pick - unchecked, length = span.end - unchecked, new_tokens = 1;
        while (length < span.end && samples.ids[pick] == row_tokens[span.row][length]) ++pick, ++length, ++new_tokens;
        span.pick = pick;
        span.end = futures.lengths[span.row] = length;
        counts[i][1] = new_tokens;
    }
}

struct Stash {
    Samples samples;
    Spans spans;
    Table<int32_t> row_tokens;
    Futures futures;
    int64_t narrow, has_floor;
    double floor;
};

void stash(const Stash& args, const Context&) {
    for (int64_t i = 0; i < args.spans.count; ++i) {
        Span& span = args.spans.table[i];
        if (span.samples) {
            args.row_tokens[span.row][span.end] = args.samples.ids[span.pick];
            args.futures.ends[span.row] = ++span.end;
            if (args.has_floor) {
                args.spans.confidence[i] += args.samples.logprobs[span.pick];
                span.samples = args.spans.confidence[i] >= float(args.floor);
            }
        }
        span.outputs = span.samples;
        span.begin = args.narrow ? span.end - span.samples : span.begin - span.lag;
        span.lag = 0;
    }
}

void trim(const Spans& spans, const Context&) {
    for (int64_t i = 0; i < spans.count; ++i) {
        Span& span = spans.table[i];
        span.end -= span.samples;
        span.outputs = span.samples = 0;
    }
}

struct LayOutBlocks {
    Batch batch;
    Spans spans;
    Table<int32_t> row_tokens;
    Ints last_positions;
    int64_t mask_token, size, drafts, most_outputs;
};

void lay_out_blocks(const LayOutBlocks& args, const Context&) {
    const auto& [batch, spans, row_tokens, last_positions, mask_token, size, drafts, most_outputs] = args;
    int32_t tokens = 0, outputs = 0;
    for (int64_t i = 0; i < spans.count; ++i) {
        Span& span = spans.table[i];
        span.pick = span.samples && outputs + drafts <= most_outputs ? outputs : -1;
        if (span.pick < 0) continue;
        const int32_t first = span.end - 1;
        for (int32_t position = first; position < first + size; ++position, ++tokens) {
            if (position > first) row_tokens[span.row][position] = int32_t(mask_token);
            batch.token_rows[tokens] = span.row;
            batch.positions[tokens] = position;
            batch.token_ids[tokens] = row_tokens[span.row][position];
            last_positions[tokens] = int32_t(first + size - 1);
            if (position < first + drafts) batch.output_index[outputs++] = tokens;
        }
    }
    batch.token_count.set(tokens);
    batch.output_count.set(outputs);
}

struct StashBlocks {
    Samples samples;
    Spans spans;
    Table<int32_t> row_tokens;
    Futures futures;
    int64_t drafts, has_floor;
    double floor;
};

void stash_blocks(const StashBlocks& args, const Context&) {
    for (int64_t i = 0; i < args.spans.count; ++i) {
        const Span& span = args.spans.table[i];
        for (int32_t draft = 0; span.pick >= 0 && draft < args.drafts; ++draft) {
            args.row_tokens[span.row][span.end + draft] = args.samples.ids[span.pick + draft];
            args.futures.ends[span.row] = span.end + draft + 1;
            if (!args.has_floor) continue;
            args.spans.confidence[i] += args.samples.logprobs[span.pick + draft];
            if (!(args.spans.confidence[i] >= float(args.floor))) break;
        }
    }
}

}  // namespace

constexpr Kernel kBookkeepingKernels[] = {
    kernel<Resolve, resolve>("resolve"),
    kernel<Layout, layout>("layout"),
    kernel<Publish, publish>("publish"),
    kernel<Stash, stash>("stash"),
    kernel<Spans, trim>("trim"),
    kernel<LayOutBlocks, lay_out_blocks>("lay_out_blocks"),
    kernel<StashBlocks, stash_blocks>("stash_blocks"),
    {},
};

}  // namespace baton
