// Stage 2: the passes of the median's search, after the first, which runs as the tiles are stored.
//
// Kept tiles are read once for every 11 bits. Beyond the budget, a sample brackets the median so tightly that the
// large histogram has a bin for every float in the bracket, and the first pass finds it. The host can't know that it
// has, so further passes are always launched. They use our own product, and return at once where there is no need.
#pragma once

#include "cuda/distances.cuh"
#include "cuda/histogram.cuh"
#include "cuda/terms.cuh"

namespace fk::FK_PATH {

// The key of this rank in the sample, by one block.
template <class T>
FK_DEVICE Count select_in_sample(const T* sample, Index count, Count rank) {
  BlockBins& bins = shared<BlockBins>();
  WholeBlock{}.each(kBins, [&](Index bin) { bins.of[bin] = 0; });
  __syncthreads();
  Count prefix = 0;
  for (int high = 8 * sizeof(T) - 1; high > 0; high -= kDigitBits) {
    const int low = greater(0, high - kDigitBits);
    WholeBlock{}.each(count, [&](Index at) {
      const Count key = key_of(sample[at]);
      if (key >> high == prefix >> high) atomicAdd(&bins.of[(key - prefix) >> low], 1u);
    });
    __syncthreads();
    const Located found = locate_and_clear(bins.of, kBins, rank);
    prefix += found.bin << low, rank -= found.before;
  }
  return prefix;
}

// A warp for each sampled pair of the group's one problem.
template <class T>
FK_KERNEL bracket_medians(FK_ARGUMENT Workspace<T> space) {
  const Slice slice = space.table.slices[0];
  const int side = static_cast<int>(block() % space.sides);
  SideState& state = space.state(0, side);
  if (state.search.done) return;
  T* sample = space.sample + side * space.samples;
  const Index number = block() / space.sides * kWarps + warp();
  const T distance = space.with_input(slice, side, [&](auto x) { return x.distance(sample_pair(number, slice.n)); });
  if (lane() == 0 && number < space.samples) sample[number] = distance;
  if (!arrives_last(state.ticket, 1, blocks_of(space.samples, kWarps))) return;

  double own_zeros = 0;
  WholeBlock{}.each(space.samples, [&](Index at) { own_zeros += sample[at] == 0; });
  const Index zeros = static_cast<Index>(WholeBlock{}.sum(own_zeros));
  const BracketRanks ranks(space.samples - zeros);
  Count ends[2] = {0, key_of(T{INFINITY})};
#pragma unroll
  for (int end = 0; end < 2; ++end) {
    const Index rank = zeros + (end ? ranks.high : ranks.low);
    if (rank >= zeros && rank < space.samples) ends[end] = select_in_sample(sample, space.samples, rank);
  }
  // The tiles round otherwise than the sample, which matters where many distances tie.
  constexpr Count slack = 256;
  if (thread() == 0) aim(state.search, greater(ends[0], slack) - slack, ends[1] + slack, space.bin_bits);
}

template <bool kStored, class T>
FK_DEVICE Fragment<T> distances_of(const Workspace<T>& space, const Panel& panel, const UpperTile& tile, int side) {
  if constexpr (kStored) return entries_of(space, tile, panel, side, tile.band, tile.column_band);
  return off_diagonal(own_distances(space, tile, side, 0, space.call.width[side]), tile);
}

// One more pass over the whole group. A block takes a run of one side's tiles, so that it flushes its counts seldom.
// Recounting is rare, and gets all the registers that it wants.
template <bool kStored, class T>
__global__ void __launch_bounds__(kThreads, kStored && sizeof(T) == 4 ? 2 : 1)
    count_digits(FK_ARGUMENT Workspace<T> space, Panel whole, Index run, bool makes_terms) {
  const int side = static_cast<int>(block() % space.sides);
  const Index end = lesser(whole.tiles, (block() / space.sides + 1) * run);
  for (Index place = block() / space.sides * run; place < end;) {
    const Slice slice = space.table.of_tile(place);
    const Index count = lesser(end, slice.first_tile + triangle(slice.bands())) - place;
    if (!space.state(slice.problem, side).search.done) {
      const Counter<T> counter(space, slice.problem, side);
      for (Index at = place; at < place + count; ++at) {
        const UpperTile tile(space.table, whole, at);
        counter.add(tile, distances_of<kStored>(space, whole, tile, side));
      }
      counter.flush();
    }
    const bool completed = finish_counting(space, slice, count, !kStored);
    if constexpr (kStored) {
      if (completed && makes_terms) make_terms_of(space, slice);
    }
    place += count;
  }
}

// Looks where the median was found: in the stored tiles, or in our own product, which may round otherwise.
template <bool kStored, class T>
FK_TILE_KERNEL(T)
find_median_pair(FK_ARGUMENT Workspace<T> space, Panel panel) {
  const UpperTile tile(space.table, panel, block() / space.sides);
  const int side = static_cast<int>(block() % space.sides);
  Search& search = space.state(tile.problem, side).search;
  if (!search.low || search.recounted == kStored) return;
  const Fragment<T> distances = distances_of<kStored>(space, panel, tile, side);
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (i < j && key_of(distances(r, c)) == search.low) {
      atomicMax(&search.pair_complement, ~static_cast<Count>(i * tile.n + j));
    }
  });
}

// The passes after the first, and then the terms.
template <class T>
void finish_medians(const Runtime& runtime, const Workspace<T>& space, const Panel& whole) {
  constexpr int key_bits = 8 * sizeof(T) - 1;
  const Index run = blocks_of(whole.tiles * space.sides, 8 * kBlocksToFill);
  const Index blocks = blocks_of(whole.tiles, run) * space.sides;
  if (space.keeps) {
    for (int known = kDigitBits; known < key_bits; known += kDigitBits) {
      launch(runtime, count_digits<true, T>, blocks, space, whole, run, known + kDigitBits >= key_bits);
    }
    return;
  }
  // Enough to start afresh, and one more: a range from the library's tiles may miss our own product's median.
  const Index passes = blocks_of(key_bits, space.bin_bits) + 1;
  for (Index pass = 0; pass < passes; ++pass) launch(runtime, count_digits<false, T>, blocks, space, whole, run, false);
  if (space.call.median_pairs) launch(runtime, find_median_pair<false, T>, whole.tiles * space.sides, space, whole);
  launch(runtime, make_terms<T>, 1, space);
}

}  // namespace fk::FK_PATH
