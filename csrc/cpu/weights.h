// Stage 4: tiles of W = ∂f/∂D, summed over the scales, and W's row sums.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

// One term's two kernels in a strip, and their slopes.
template <class T>
struct KernelStrips {
  StripBuffer<T> values[2], slopes[2];
};

// Writes one term's strip of a side's W, plus that of the `earlier` terms, if any. Returns the term's Σ W∘D.
template <bool kVariance, class T>
FK_INLINE T weigh_strip(const Workspace<T>& space, int number, int side, Strip<T> strip, const KernelStrips<T>& kernels,
                        const T* distances, const T* earlier, T* out) {
  using V = Vector<T>;
  const T cross = space.terms[number].cross, self = space.terms[number].self[side];
  const T m = static_cast<T>(space.slice.n - 2);
  const TermRows<T> rows = space.rows(number);
  const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
  const StripBuffer<T>&own = kernels.values[side], &other = kernels.values[1 - side], &slope = kernels.slopes[side];
  V moments[2] = {};
  strip.each_vector([&](int r, int c) {
    const Index i = strip.tile.row + strip.row + r, j = strip.tile.column + c;
    const int at = r * kTile + c;
    V gradient = entry_gradient(cross, self, own(r, c), other(r, c), u[i], load(u + j));
    if constexpr (kVariance) gradient += variance_gradient(m, other(r, c), e[i], load(e + j), b[i], load(b + j));
    const V weight = gradient * slope(r, c), moment = moments[0] + weight * load(distances + at);
    moments[0] = moments[1], moments[1] = moment;  // two chains of additions, which overlap
    store(out + at, earlier ? load(earlier + at) + weight : weight);
  });
  return sum_lanes<T>(moments[0] + moments[1]);
}

// Where a side's tile of W goes, which may be its tile of distances, and W's row sums. Null where W is not wanted.
template <class T>
struct WeightTarget {
  T* tile;
  double* sums;
};

// Also adds each term's Σ W∘D, for the tile and its mirror image, to the slot's slopes.
template <class T>
void weigh_tile(const Workspace<T>& space, Tile tile, const T* x, const T* y, const WeightTarget<T> (&targets)[2],
                Index slot) {
  const int terms = space.call.options.terms;
  const bool variance = space.call.options.statistic == Statistic::variance;
  const T* const entries[] = {x, y};
  KernelStrips<T> kernels;
  StripBuffer<T> partial[2];  // the sum of the terms so far
  double moments[kMaxTerms][2];
  std::fill_n(moments[0], 2 * terms, 0.0);
  each_strip<T>(tile, [&](Strip<T> strip) {
    for (int number = 0; number < terms; ++number) {
      for (int side = 0; side < 2; ++side) {
        if (targets[side].tile) {
          space.evaluate(number, side, strip, entries[side], kernels.values[side], kernels.slopes[side]);
        } else {
          space.evaluate(number, side, strip, entries[side], kernels.values[side]);
        }
      }
      for (int side = 0; side < 2; ++side) {
        if (!targets[side].tile) continue;
        const T *distances = strip.of(entries[side]), *earlier = number ? partial[side].data : nullptr;
        T* out = number + 1 < terms ? partial[side].data : targets[side].tile + strip.row * kTile;
        moments[number][side] += variance
                                     ? weigh_strip<true>(space, number, side, strip, kernels, distances, earlier, out)
                                     : weigh_strip<false>(space, number, side, strip, kernels, distances, earlier, out);
      }
    }
  });
  for (int side = 0; side < 2; ++side) {
    T* weights = targets[side].tile;
    if (!weights) continue;
    for (int number = 0; number < terms; ++number) {
      space.slopes[(slot * terms + number) * 2 + side] += 2 * moments[number][side];
    }
    RowSums<T> sums(tile, targets[side].sums);
    each_strip<T>(tile, [&](Strip<T> strip) {
      sums.add(strip, [&](int r, int c) { return load(strip.of(weights) + r * kTile + c); });
    });
    if (tile.diagonal()) mirror_upper(tile, weights);
  }
}

template <class T>
void overwrite_with_weights(Team team, const Workspace<T>& space) {
  team.each(space.parts, [&](Index part) {
    for (int side = 0; side < 2; ++side) std::fill_n(space.weight_sums(side, part), space.stride, 0.0);
    space.each_tile_of(team, part, [&](Tile tile, const T* x, const T* y) {
      WeightTarget<T> targets[2] = {};
      for (int side = 0; side < 2; ++side) {
        if (!wants_weights(space.call, side)) continue;
        targets[side] = {space.sides[side].kept + Triangle::offset(tile), space.weight_sums(side, part)};
      }
      weigh_tile(space, tile, x, y, targets, part);
    });
  });
}

}  // namespace fk::FK_PATH
