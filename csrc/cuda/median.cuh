// Stage 3: the medians. A sample brackets each, one pass counts the distances, and one block finds the bin.
//
// That pass is nearly always enough. The host can't know that it was, so further ones are always launched, with few
// blocks, which return at once where there is no need. Beyond the budget they use our own product.
#pragma once

#include "cuda/distances.cuh"
#include "cuda/histogram.cuh"
#include "cuda/terms.cuh"

namespace fk::FK_PATH {

// The sample has the leading 32 bits of each distance, or this for equal rows.
constexpr std::uint32_t kNoSample = ~0u;

template <class T>
constexpr int kUnsampledBits = 8 * sizeof(T) - 32;

// From a kept tile by one thread, or else from the rows by a warp.
template <class T>
FK_DEVICE std::uint32_t sample_distance(const Workspace<T>& space, int side, Pair pair) {
  T distance;
  bool differ;
  if (space.keeps) {
    const KeptPair kept = find_kept(space, pair);
    distance = Entries<T>(space, kept.tile, side).at(kept.tile, kept.row, kept.column);
  } else {
    distance = space.with_input(side, [&](auto x) { return x.distance(pair); });
  }
  if (space.side[side].library) {
    differ = space.hashes(side, 0)[pair.i] != space.hashes(side, 0)[pair.j];
  } else {
    differ = distance > 0;
  }
  return differ ? static_cast<std::uint32_t>(key_of(std::fmax(distance, T{0})) >> kUnsampledBits<T>) : kNoSample;
}

template <class T>
FK_KERNEL bracket_medians(FK_ARGUMENT Workspace<T> space, SideRange sides) {
  const int side = sides.first + static_cast<int>(blockIdx.y);
  SideState<T>& state = space.state(side);
  std::uint32_t* sample = space.sample + Index{space.problem() * space.sides + side} * space.samples;
  const Index number = space.keeps ? block() * kThreads + thread() : block() * kWarps + warp();
  const std::uint32_t sampled = sample_distance(space, side, sample_pair(number, space.n()));
  if (space.keeps || lane() == 0) sample[number] = sampled;
  if (!arrives_last(state.ticket, gridDim.x)) return;

  constexpr int kKeys = Workspace<T>::kMostSamples / kThreads;
  std::uint32_t keys[kKeys];
  int valid = 0;
#pragma unroll
  for (int k = 0; k < kKeys; ++k) {
    keys[k] = k * kThreads < space.samples ? sample[k * kThreads + thread()] : kNoSample;
    valid += keys[k] != kNoSample;
  }
  const BracketRanks ranks(join_block<Add>(valid));
  // Both ends by bisection on the bits, with their two counts in one word. The last bits are slack, since the tiles
  // may round otherwise than the sample, which matters where many distances tie.
  constexpr std::uint32_t slack = 1 << 12;
  std::uint32_t low = 0, high = 0;
#pragma unroll 1
  for (std::uint32_t bit = 1 << 30; bit >= slack; bit /= 2) {
    int under = 0;
#pragma unroll
    for (int k = 0; k < kKeys; ++k) under += (keys[k] < (low | bit)) + (keys[k] < (high | bit) ? 1 << 16 : 0);
    under = join_block<Add>(under);
    if (under % (1 << 16) <= ranks.low) low |= bit;
    if (under / (1 << 16) <= ranks.high) high |= bit;
  }
  if (thread() != 0) return;
  state.search.bracket = Count{greater(low, slack) - slack} << kUnsampledBits<T>;
  aim(state.search, state.search.bracket, Count{high + 2 * slack} << kUnsampledBits<T>, space.bin_bits);
}

// It holds few numbers, so a third block fits, and keeps more loads in flight.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    count_distances(FK_ARGUMENT Workspace<T> space, Slab slab, SideRange sides) {
  const Tile tile = space.tile_in_grid(slab, sides.count);
  if (!tile.is_empty()) count_tile(space, tile, sides.first + static_cast<int>(blockIdx.x % sides.count));
}

template <class T>
FK_DEVICE void count_by_own_product(const Workspace<T>& space, const Tile& tile, int side) {
  Counter<T> counter(space, side);
#pragma unroll 1
  for (int number = 0; number < kTilePatches; ++number) {
    const Patch patch(space.cover, tile, number);
    if (!patch.has_pairs) continue;
    const Fragment<T> distances = own_product<false>(space, patch, side);
    each_inside(patch.row, patch.column, tile.n, tile.n, [&](int r, int c, Index i, Index j) {
      counter.add(distances(r, c), distances(r, c) > 0 && (!tile.is_diagonal() || i < j));
    });
  }
  counter.flush();
}

// By one block, once a side's median is known. The last side makes the terms.
template <class T>
FK_DEVICE void finish_side(const Workspace<T>& space, int side) {
  measure_norms(space, side);
  if (arrives_last(space.problem_tickets[space.problem()], space.sides)) make_terms(space);
}

// A block for each side, after the first pass. A problem of one tile has had none, and the block makes all its passes.
template <class T>
FK_LONE_KERNEL settle_medians(FK_ARGUMENT Workspace<T> space) {
  const int side = static_cast<int>(blockIdx.y);
  if (space.side[side].has_median && space.samples) {
    if (!narrow_search(space, side)) return;
  } else if (space.side[side].has_median) {
    if (thread() == 0) aim(space.state(side).search, 0, key_of(T{INFINITY}) + 1, space.bin_bits);
    __syncthreads();
    do {
      count_tile(space, space.tile(space.whole(), 0, 0), side);
      __threadfence();
      __syncthreads();
    } while (!narrow_search(space, side));
  }
  finish_side(space, side);
}

// One more pass, for the searches that are not done.
template <class T>
FK_LONE_KERNEL recount_distances(FK_ARGUMENT Workspace<T> space, SideRange sides) {
  const int side = sides.first + static_cast<int>(blockIdx.y);
  SideState<T>& state = space.state(side);
  if (state.search.done) return;
  space.each_tile(space.whole(), [&](const Tile& tile) {
    space.keeps ? count_tile(space, tile, side) : count_by_own_product(space, tile, side);
  });
  if (arrives_last(state.ticket, gridDim.x) && narrow_search(space, side)) finish_side(space, side);
}

// A pair is ranked by how many floats it lies from the median, and then by i·n + j. `Search::nearest_pair` is the
// complement of the least rank, so that zero is none. It is at the median itself unless our own product found that.
constexpr int kPairBits = 48;

template <class T>
FK_KERNEL find_median_pairs(FK_ARGUMENT Workspace<T> space, Slab slab, SideRange sides) {
  constexpr int kRun = 16 / sizeof(T);
  const Tile tile = space.tile_in_grid(slab, sides.count);
  const int side = sides.first + static_cast<int>(blockIdx.x % sides.count);
  Search& search = space.state(side).search;
  const Count median = search.median;
  if (tile.is_empty() || !median) return;
  const Runs<T> entries({space, tile, side}, tile);
  __syncthreads();
  const Mask mask(tile);
  Count nearest = 0;
  each_run<kRun>(0, tile.rows(), [&](int first) {
    const Fragment<T, kRun> distances = entries.template run<kRun>(first);
    each_entry<kRun>([&](int r, int c) {
      const Count key = key_of(distances(r, c)), apart = greater(key, median) - lesser(key, median);
      const Count i = tile.row + first + r, j = tile.column + lane_column() + c;
      if (!mask.has(first + r, c) || apart >> (64 - kPairBits)) return;
      nearest = greater(nearest, ~(apart << kPairBits | (lesser(i, j) * tile.n + greater(i, j))));
    });
  });
  nearest = join_lanes<Larger>(nearest);
  if (lane() == 0) raise_to(search.nearest_pair, nearest);
}

// i·n + j of the side's median pair, or −1.
FK_DEVICE Index median_pair(const Search& search) {
  return search.nearest_pair ? static_cast<Index>(~search.nearest_pair % (Count{1} << kPairBits)) : -1;
}

template <class T>
SideRange sides_with_medians(const Workspace<T>& space) {
  return SideRange::where(space, [](const Side<T>& side) { return side.has_median; });
}

template <class T>
void bracket(const Runtime& runtime, const Workspace<T>& space) {
  const SideRange sides = sides_with_medians(space);
  launch(runtime, bracket_medians<T>, {space.samples / (space.keeps ? kThreads : kWarps), sides.count, space.problems},
         space, sides);
}

// Finishes the medians after their first pass, and makes the terms.
template <class T>
void settle_terms(const Runtime& runtime, const Workspace<T>& space) {
  launch(runtime, settle_medians<T>, {1, space.sides, space.problems}, space);
  if (!space.samples) return;
  // Enough to start afresh. Beyond the budget one more, as a bin of the library's tiles may miss our product's median.
  const int bits = 8 * sizeof(T) - (needs_exact_median(space) ? 1 : 2);
  const SideRange sides = sides_with_medians(space);
  const Grid grid{space.few_blocks(Index{space.cover.rows} * space.cover.reach), sides.count, space.problems};
  for (Index pass = blocks_of(bits, space.bin_bits) + !space.keeps; pass > 0; --pass) {
    launch(runtime, recount_distances<T>, grid, space, sides);
  }
}

}  // namespace fk::FK_PATH
