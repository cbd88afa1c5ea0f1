// Stage 4: each stored tile is overwritten by W = ∂f/∂D, summed over the scales.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// Also adds each term's Σ W∘D to the tile's slopes, where the bandwidth needs a gradient.
template <Kernel kOwn, Kernel kOther, class T>
FK_DEVICE Fragment<T> weigh_tile(const Workspace<T>& space, const UpperTile& tile, Index place, int side,
                                 const Fragment<T>& own, const Fragment<T>& other) {
  const int terms = space.call.options.terms;
  const bool variance = space.call.options.statistic == Statistic::variance;
  const int last_row = last_line(tile.row(), tile.n) - fragment_row();
  const int last_column = last_line(tile.column(), tile.n) - fragment_column();
  const int diagonal = tile.band == tile.column_band ? fragment_row() - fragment_column() : -kTile;
  const Index row = tile.row() + fragment_row(), column = tile.column() + fragment_column();
  Fragment<T> weights{};
  for (int number = 0; number < terms; ++number) {
    const Term<T>& term = space.terms_of(tile)[number];
    const Radial<T> own_radial = term.radial[side], other_radial = term.radial[1 - side];
    const T cross = term.cross, self = term.self[side], m = static_cast<T>(tile.n - 2);
    const TermRows<T> rows = space.rows(tile, number);
    const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
    T slope = 0;
    each_entry([&](int r, int c) {
      if (r > last_row || c > last_column || c - r == diagonal) return;
      if (kind_of(kOwn).of_distances && own(r, c) <= 0) return;  // equal rows pull nowhere
      const Index i = row + r, j = column + c;
      const T l = evaluate<kOther>(other_radial, other(r, c)).value;
      const auto k = evaluate<kOwn>(own_radial, own(r, c));
      T gradient = entry_gradient(cross, self, k.value, l, u[i], u[j]);
      if (variance) gradient += variance_gradient(m, l, e[i], e[j], b[i], b[j]);
      weights(r, c) += gradient * k.slope;
      slope += gradient * k.slope * own(r, c);
    });
    if (!space.wants_slopes()) continue;
    const double total = WholeBlock{}.sum(slope) * (tile.band == tile.column_band ? 1 : 2);
    if (thread() == 0) space.slopes[(place * terms + number) * 2 + side] += total;
  }
  return weights;
}

template <class T>
struct ColumnSums {
  T of[kRowLanes][kTile];
};

// Stores a tile of W and its sums.
template <class T>
FK_DEVICE void store_weights(const Workspace<T>& space, Index place, int side, const Fragment<T>& weights) {
  ColumnSums<T>& columns = shared<ColumnSums<T>>();
  __syncthreads();  // the other side's readers are done
  store_tile(space.tiles[side] + place * kTileArea, weights);
  T* sums = space.weight_sums[side] + place * 2 * kTile;
#pragma unroll
  for (int at = 0; at < kQuad; ++at) {
    const T along_row = sum_lanes<kRowLanes>(weights(at, 0) + weights(at, 1) + weights(at, 2) + weights(at, 3));
    if (fragment_column() == 0) sums[fragment_row() + at] = along_row;
    columns.of[thread() / kRowLanes][fragment_column() + at] =
        weights(0, at) + weights(1, at) + weights(2, at) + weights(3, at);
  }
  __syncthreads();
  if (thread() >= kTile) return;
  T along_column = 0;
  for (int part = 0; part < kRowLanes; ++part) along_column += columns.of[part][thread()];
  sums[kTile + thread()] = along_column;
}

// By one block, once all of the problem's W has been made.
template <class T>
FK_DEVICE void find_variance_factor(const Workspace<T>& space, const Slice& slice, int side) {
  const WholeBlock group;
  SideState& state = space.state(slice.problem, side);
  double moment = 0, squared_mean = 0;
  group.each(space.slots_of(slice) * space.call.options.terms,
             [&](Index at) { moment += space.slopes_of(slice)[2 * at + side]; });
  group.each(space.call.width[side], [&](Index k) {
    const double mean = space.mean_of(slice, side)[k] * state.prescale;
    squared_mean += mean * mean;
  });
  moment = group.sum(moment), squared_mean = group.sum(squared_mean);
  if (group.leads()) state.variance_factor = variance_factor(moment, slice.n, state.mean_norm, squared_mean);
}

// y has weights only where it has x's kernel, so the sides can swap.
template <Kernel kX, Kernel kY, class T>
FK_TILE_KERNEL(T)
write_weights(FK_ARGUMENT Workspace<T> space, Panel panel) {
  const UpperTile tile(space.table, panel, block());
  const Index place = space.place(tile, panel, tile.band, tile.column_band);
  Fragment<T> own = entries_of(space, tile, panel, 0, tile.band, tile.column_band);
  Fragment<T> other = entries_of(space, tile, panel, 1, tile.band, tile.column_band);
#pragma unroll 1
  for (int side = 0; side < space.sides; ++side) {
    if (wants_weights(space.call, side)) {
      const Fragment<T> weights = weigh_tile<kX, kY>(space, tile, place, side, own, other);
      if (space.call.gradient[side]) store_weights(space, place, side, weights);
    }
    const Fragment<T> swapped = own;
    own = other, other = swapped;
  }
  if (!space.call.options.proportional || !arrives_last(space.problem_tickets[tile.problem], 1, triangle(tile.bands())))
    return;
#pragma unroll 1
  for (int side = 0; side < space.sides; ++side) {
    if (follows_variance(space.call, side)) find_variance_factor(space, tile, side);
  }
}

}  // namespace fk::FK_PATH
