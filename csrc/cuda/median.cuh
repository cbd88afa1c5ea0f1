// Stage 2: the exact lower median of the positive distances, by radix selection.
//
// Positive floats order as their bits do. Each round counts the next 11 bits of the distances that share the
// median's digits so far. The counts are integers, so the order of the atomics can't change them.
#pragma once

#include "cuda/distances.cuh"

namespace fk::FK_PATH {

struct BlockBins {
  unsigned of[kBins];
};

struct RunCounts {
  Count of[kThreads], of_warp[kWarps];
};

// body(a distance's bits, i, j) for this thread's positive distances above the diagonal.
template <class T, class Body>
FK_DEVICE void each_positive(const Workspace<T>& space, const UpperTile& tile, Body body) {
  const Fragment<T> distances = entries_of(space, tile, tile.side, tile.row, tile.column);
  each_inside(tile.row, tile.column, tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (i < j && distances(r, c) > 0) body(static_cast<Count>(bits_as<typename Real<T>::Bits>(distances(r, c))), i, j);
  });
}

// The digit is bits `low` up to `high`.
template <class T>
FK_KERNEL count_digits(FK_ARGUMENT Workspace<T> space, int high, int low) {
  const UpperTile tile(space.table, space.sides);
  if (!space.call.options.median[tile.side]) return;
  SideState& state = space.state(tile.problem, tile.side);
  BlockBins& bins = shared<BlockBins>();
  WholeBlock{}.each(kBins, [&](Index bin) { bins.of[bin] = 0; });
  __syncthreads();
  // Leading digits are nearly all alike, so a run of one digit costs one atomic.
  const Count prefix = state.prefix;
  unsigned digit = 0, run = 0;
  each_positive(space, tile, [&](Count key, Index, Index) {
    if (key >> high != prefix >> high) return;
    const auto next = static_cast<unsigned>((key - prefix) >> low);
    if (next != digit && run) atomicAdd(&bins.of[digit], run);
    run = next == digit ? run + 1 : 1;
    digit = next;
  });
  if (run) atomicAdd(&bins.of[digit], run);
  __syncthreads();
  WholeBlock{}.each(kBins, [&](Index bin) {
    if (bins.of[bin]) atomicAdd(&state.bins[bin], Count{bins.of[bin]});
  });
}

// One block for each side of each problem. A thread takes a run of bins, and clears it for the next round.
static FK_KERNEL choose_digit(SideState* states, bool first_round, int low) {
  constexpr int run = kBins / kThreads;
  SideState& state = states[block()];
  RunCounts& runs = shared<RunCounts>();
  Count* bins = state.bins + thread() * run;
  Count rank = state.rank, own = 0, before = 0, total = 0;
  for (int bin = 0; bin < run; ++bin) own += bins[bin];
  runs.of[thread()] = own;
  const Count in_warp = sum_lanes(own);
  if (lane() == 0) runs.of_warp[warp()] = in_warp;
  __syncthreads();
  for (int w = 0; w < kWarps; ++w) {
    total += runs.of_warp[w];
    if (w < warp()) before += runs.of_warp[w];
  }
  for (int other = warp() * kWarp; other < thread(); ++other) before += runs.of[other];
  if (first_round && total) rank = (total - 1) / 2;
  for (int bin = 0; bin < run; ++bin) {
    if (before <= rank && rank < before + bins[bin]) {
      state.prefix += static_cast<Count>(thread() * run + bin) << low;
      state.rank = rank - before;
    }
    before += bins[bin];
    bins[bin] = 0;
  }
}

template <class T>
FK_KERNEL find_median_pair(FK_ARGUMENT Workspace<T> space) {
  const UpperTile tile(space.table, space.sides);
  SideState& state = space.state(tile.problem, tile.side);
  each_positive(space, tile, [&](Count key, Index i, Index j) {
    if (key == state.prefix) atomicMax(&state.pair_complement, ~static_cast<Count>(i * tile.n + j));
  });
}

// Leaves the median's bits in each state's prefix: zero where no distance is positive.
template <class T>
void find_medians(const Runtime& runtime, const Workspace<T>& space) {
  const Options& options = space.call.options;
  if (options.kernel == Kernel::linear || !(options.median[0] || (space.sides == 2 && options.median[1]))) return;
  const Slice& total = space.table.total;
  constexpr int top = 8 * sizeof(T) - 1;  // the sign is zero
  for (int high = top; high > 0; high -= kDigitBits) {
    const int low = greater(0, high - kDigitBits);
    launch(runtime, count_digits<T>, total.first_tile * space.sides, space, high, low);
    launch(runtime, choose_digit, total.problem * space.sides, space.states, high == top, low);
  }
  if (space.call.median_pairs) launch(runtime, find_median_pair<T>, total.first_tile * space.sides, space);
}

}  // namespace fk::FK_PATH
