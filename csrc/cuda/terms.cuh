// A problem's terms, made by one block once its medians are known.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
struct SampledEntries {
  T of[2][kTypicalPairs];
};

template <class T>
FK_DEVICE void make_terms_of(const Workspace<T>& space, const Slice& slice) {
  SampledEntries<T>& sampled = shared<SampledEntries<T>>();
  __syncthreads();  // the medians are written, and the last call's readers are done
  for (int task = warp(); task < space.sides * kTypicalPairs; task += kWarps) {
    const int side = task / kTypicalPairs, number = task % kTypicalPairs;
    const Pair pair = sample_pair(number, slice.n);
    T entry;
    if (space.keeps) {
      const Index place = space.place(slice, {}, pair.i / kTile, pair.j / kTile);
      entry = space.tiles[side][place * kTileArea + pair.i % kTile * kTile + pair.j % kTile];
    } else {
      const bool of_distances = kind_of(space.call.options.kernel).of_distances;
      entry = space.with_input(slice, side, [&](auto x) { return of_distances ? x.distance(pair) : x.dot(pair); });
    }
    if (lane() == 0) sampled.of[side][number] = entry;
  }
  __syncthreads();
  if (thread() >= space.call.options.terms) return;
  Spread spreads[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side >= space.sides) break;
    const SideState& state = space.state(slice.problem, side);
    spreads[side] = {state.prescale,
                     state.mean_norm,
                     state.mean_square_norm,
                     rough_median<kTypicalPairs>([&](int number) { return sampled.of[side][number]; }),
                     bits_as<T>(static_cast<typename Real<T>::Bits>(state.search.low)),
                     state.mean_norm < INFINITY};
  }
  space.terms_of(slice)[thread()] = make_term<T>(space.call, slice.problem, thread(), slice.n, spreads);
}

// For calls in which no pass of the median's is there to do it.
template <class T>
FK_KERNEL make_terms(FK_ARGUMENT Workspace<T> space) {
  make_terms_of(space, space.table.slices[block()]);
}

}  // namespace fk::FK_PATH
