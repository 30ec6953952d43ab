// The all-gather of ranks on one host, through memory that they all map.
#include <algorithm>

#include "../kernels/buffers.h"
#include "stream.h"

namespace baton {
namespace {

constexpr Nanoseconds kSpin = 2 * kMillisecond;  // longer than a host thread borrows a peer's core for
constexpr int64_t kHeader = 32;                  // floats, which give a counter two cache lines to itself

// Each rank writes only its own row: how many pieces it has posted, then two buffers that take turns. A peer posts
// piece n + 1 only after it has read piece n, so whoever has seen that may overwrite piece n with piece n + 2.
struct Board {
    Table<float> rows;
    int64_t rank;
    HostCall may_wait;  // asked at each poll of a long wait
    Nanoseconds poll;

    int64_t piece_size() const { return (rows.columns - kHeader) / 2; }
    std::atomic<int64_t>& posted(int64_t by) const { return *reinterpret_cast<std::atomic<int64_t>*>(rows[by].data); }
    float* buffer(int64_t by, int64_t piece) const { return rows[by].data + kHeader + piece % 2 * piece_size(); }

    void await(int64_t peer, int64_t piece, Pool& pool) const {
        const auto is_posted = [&] { return posted(peer) > piece; };
        if (Signal::spin(is_posted, kSpin)) return;
        pool.rest();
        for (Nanoseconds start = now(), asked = start; !is_posted();) {
            std::this_thread::sleep_for(std::chrono::nanoseconds(std::min((now() - start) / 16, kMillisecond)));
            if (now() - asked < poll) continue;
            require(may_wait(), "another rank did not come");
            asked = now();
        }
    }
};

// A rectangle of a table, with its numbers counted row by row.
struct Part {
    Activations cells;

    int64_t size() const { return cells.rows * cells.columns; }

    // Calls copy(numbers, their offset from `first`, how many) for the runs of up to `most` numbers from `first` on.
    template <class Copy>
    void for_runs(int64_t first, int64_t most, const Copy& copy) const {
        for (int64_t at = first, end = std::min(size(), first + most), run; at < end; at += run) {
            run = std::min(cells.columns - at % cells.columns, end - at);
            copy(cells[at / cells.columns].data + at % cells.columns, at - first, run);
        }
    }
};

struct AllGather {
    Board board;
    Activations x;
    Table<int32_t> edges;  // one in each row
    Ints count;            // of live rows, if the edges divide the columns; absent if they divide the rows

    Part part(int64_t rank) const {
        const int64_t begin = edges[rank][0], end = edges[rank + 1][0];
        require(0 <= begin && begin <= end && end <= (count.data ? x.columns : x.rows), "an edge is out of range");
        if (!count.data) return {{x.data + begin * x.stride, end - begin, x.columns, x.stride}};
        require(0 <= count[0] && count[0] <= x.rows, "the count exceeds the rows");
        return {{x.data + begin, count[0], end - begin, x.stride}};
    }
};

void all_gather(const AllGather& args, const Context& context) {
    if (context.stream.failure()) return;  // no peer may get what came of it, and no second deadline is waited out
    const Board& board = args.board;
    const int64_t ranks = board.rows.rows, step = board.piece_size();
    int64_t most = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) most = std::max(most, args.part(rank).size());
    for (int64_t first = 0; first < most; first += step) {
        const int64_t piece = board.posted(board.rank);
        args.part(board.rank).for_runs(first, step, [&](const float* numbers, int64_t offset, int64_t size) {
            std::copy_n(numbers, size, board.buffer(board.rank, piece) + offset);
        });
        ++board.posted(board.rank);
        for (int64_t turn = 1; turn < ranks; ++turn) {
            const int64_t peer = (board.rank + turn) % ranks;
            board.await(peer, piece, context.pool);
            args.part(peer).for_runs(first, step, [&](float* numbers, int64_t offset, int64_t size) {
                std::copy_n(board.buffer(peer, piece) + offset, size, numbers);
            });
        }
    }
}

}  // namespace

constexpr Kernel kExchangeKernels[] = {kernel<AllGather, all_gather>("all_gather"), {}};

}  // namespace baton
