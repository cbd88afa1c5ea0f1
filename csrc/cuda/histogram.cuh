// The search for the exact lower median of the positive distances.
//
// Positive floats order as their bits do. A pass counts those bits into a histogram over a range, and the median's bin
// becomes the next range, until a bin is one bit pattern. The counts are integers, so the order of the atomics can't
// change them.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
FK_DEVICE Count key_of(T distance) {
  return static_cast<Count>(bits_as<typename Real<T>::Bits>(distance));
}

// Sets the bins to cover the keys from `low` to `end`, as finely as they can.
FK_DEVICE void aim(Search& search, Count low, Count end, int bin_bits) {
  search.low = low, search.end = end, search.shift = 0;
  while ((end - low - 1) >> search.shift >> bin_bits) ++search.shift;
}

struct Located {
  Count bin, before;  // `bin` is the number of bins if the rank lies beyond them
};

struct RunCounts {
  Count of[kThreads], of_warp[kWarps];
  Located found;
};

// The bin that holds this rank, for the whole block. A thread takes a run of bins, and clears it for the next pass.
template <class Bin>
FK_DEVICE Located locate_and_clear(Bin* bins, Count count, Count rank) {
  RunCounts& runs = shared<RunCounts>();
  const Count run = (count + kThreads - 1) / kThreads, first = thread() * run, end = lesser(count, first + run);
  Count own = 0, before = 0;
  for (Count bin = first; bin < end; ++bin) own += bins[bin];
  const Count in_warp = sum_lanes(own);
  __syncthreads();  // the last call's readers are done
  runs.of[thread()] = own;
  if (lane() == 0) runs.of_warp[warp()] = in_warp;
  if (thread() == 0) runs.found = {count, 0};
  __syncthreads();
  for (int w = 0; w < warp(); ++w) before += runs.of_warp[w];
  for (int other = warp() * kWarp; other < thread(); ++other) before += runs.of[other];
  for (Count bin = first; bin < end; ++bin) {
    if (before <= rank && rank < before + bins[bin]) runs.found = {bin, before};
    before += bins[bin];
    bins[bin] = 0;
  }
  __syncthreads();
  return runs.found;
}

struct BlockBins {
  unsigned of[kBins], positive, below;
};

// One block's counts for one side of one problem. Small histograms gather in shared memory. The large one is hit by
// few distances, which go straight to it.
template <class T>
class Counter {
 public:
  FK_DEVICE Counter(const Workspace<T>& space, Index problem, int side)
      : search_(space.state(problem, side).search),
        bins_(space.bins_of(problem, side)),
        gathers_(space.bin_bits == kDigitBits) {
    BlockBins& own = shared<BlockBins>();
    __syncthreads();  // the last counter's readers are done
    WholeBlock{}.each(gathers_ ? kBins : 0, [&](Index bin) { own.of[bin] = 0; });
    if (thread() == 0) own.positive = own.below = 0;
    __syncthreads();
  }

  FK_DEVICE void add(const UpperTile& tile, const Fragment<T>& distances) const {
    using Key = std::make_unsigned_t<typename Real<T>::Bits>;
    BlockBins& own = shared<BlockBins>();
    const Key low = static_cast<Key>(search_.low), span = static_cast<Key>(search_.end - search_.low);
    const int shift = search_.shift;
    const int diagonal = tile.band == tile.column_band ? fragment_row() - fragment_column() : -kTile;
    // Leading digits are nearly all alike, so a run of one digit costs one atomic.
    unsigned positive = 0, below = 0, digit = 0, run = 0;
    const auto end_run = [&] {
      if (run && gathers_) atomicAdd(&own.of[digit], run);
      if (run && !gathers_) atomicAdd(&bins_[digit], Count{run});
    };
    each_entry([&](int r, int c) {
      if (c - r <= diagonal || !(distances(r, c) > 0)) return;
      const Key key = bits_as<Key>(distances(r, c));
      ++positive, below += key < low;
      if (key - low >= span) return;
      const auto next = static_cast<unsigned>((key - low) >> shift);
      if (next != digit) end_run(), run = 0;
      digit = next, ++run;
    });
    end_run();
    atomicAdd(&own.positive, positive);
    atomicAdd(&own.below, below);
  }

  FK_DEVICE void flush() const {
    BlockBins& own = shared<BlockBins>();
    __syncthreads();
    WholeBlock{}.each(gathers_ ? kBins : 0, [&](Index bin) {
      if (own.of[bin]) atomicAdd(&bins_[bin], Count{own.of[bin]});
    });
    if (thread() != 0) return;
    atomicAdd(&search_.positive, Count{own.positive});
    atomicAdd(&search_.below, Count{own.below});
  }

 private:
  Search& search_;
  Count* bins_;
  bool gathers_;
};

// After a whole pass, by one block: narrows the range to the median's bin, or moves it to the side where that lies.
template <class T>
FK_DEVICE void narrow_search(const Workspace<T>& space, Index problem, int side, bool recounted) {
  Search& stored = space.state(problem, side).search;
  Search search = stored;
  if (search.done) return;
  const Count rank = search.positive ? (search.positive - 1) / 2 : 0;
  const Count bins = ((search.end - search.low - 1) >> search.shift) + 1;
  const Count bin = locate_and_clear(space.bins_of(problem, side), bins, rank - search.below).bin;
  if (thread() != 0) return;
  if (!search.positive) {
    search.low = 0, search.done = true;
  } else if (rank < search.below) {
    aim(search, 0, search.low, space.bin_bits);
  } else if (bin == bins) {
    aim(search, search.end, key_of(T{INFINITY}) + 1, space.bin_bits);
  } else {
    const Count low = search.low + (bin << search.shift);
    search.done = search.shift == 0;
    aim(search, low, lesser(search.end, low + (Count{1} << search.shift)), space.bin_bits);
  }
  search.positive = search.below = 0;
  search.recounted = recounted;
  stored = search;
}

// Reports tiles of one side as counted. The block that completes a problem's pass narrows both searches.
template <class T>
FK_DEVICE bool finish_counting(const Workspace<T>& space, const Slice& slice, Index tiles, bool recounted) {
  if (!arrives_last(space.problem_tickets[slice.problem], tiles, triangle(slice.bands()) * space.sides)) return false;
  for (int side = 0; side < space.sides; ++side) narrow_search(space, slice.problem, side, recounted);
  return true;
}

}  // namespace fk::FK_PATH
