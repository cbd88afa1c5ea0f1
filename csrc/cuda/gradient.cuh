// Stage 4: W = ∂f/∂D, summed over the scales, and ∂f/∂X = 4 (diag(W1) − W) X.
//
// A block sweeps a band from side to side. It builds each tile of W in shared memory, and adds that tile's share to
// the panels of the gradient that it alone owns.
#pragma once

#include "cuda/distances.cuh"

namespace fk::FK_PATH {

template <class T>
struct WeightTile {
  alignas(16) T entries[kTileArea];
};

// Also adds each term's Σ W∘D to the band's slopes, where the bandwidth needs a gradient.
template <Kernel kOwn, Kernel kOther, class T>
FK_DEVICE Fragment<T> weigh_tile(const Workspace<T>& space, const Band& band, int side, Index column) {
  const Fragment<T> own = entries_of(space, band, side, band.row, column);
  const Fragment<T> other = entries_of(space, band, 1 - side, band.row, column);
  const int terms = space.call.options.terms;
  const bool variance = space.call.options.statistic == Statistic::variance;
  Fragment<T> weights{};
  for (int number = 0; number < terms; ++number) {
    const Term<T>& term = space.terms_of(band)[number];
    const Radial<T> own_radial = term.radial[side], other_radial = term.radial[1 - side];
    const T cross = term.cross, self = term.self[side], m = static_cast<T>(band.n - 2);
    const TermRows<T> rows = space.rows(band, number);
    const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
    T slope = 0;
    each_inside(band.row, column, band.n, band.n, [&](int r, int c, Index i, Index j) {
      if (i == j || (kOwn != Kernel::linear && own(r, c) <= 0)) return;  // equal rows pull nowhere
      const T l = evaluate<kOther>(other_radial, other(r, c)).value;
      const auto k = evaluate<kOwn>(own_radial, own(r, c));
      T gradient = entry_gradient(cross, self, k.value, l, u[i], u[j]);
      if (variance) gradient += variance_gradient(m, l, e[i], e[j], b[i], b[j]);
      weights(r, c) += gradient * k.slope;
      slope += gradient * k.slope * own(r, c);
    });
    if (!space.call.bandwidth_gradient || band.way > 0) continue;
    const double total = WholeBlock{}.sum(slope);
    double& stored = space.slopes[((band.first_band + band.row / kTile) * terms + number) * 2 + side];
    if (thread() == 0) stored = column ? stored + total : total;
  }
  return weights;
}

// y has weights only where it has x's kernel, so the sides can swap.
template <Kernel kOwn, Kernel kOther, class T>
FK_LARGE_KERNEL multiply_weights(FK_ARGUMENT Workspace<T> space, int side) {
  const Band band(space.table, space.ways[side]);
  const Index width = space.call.width[side];
  const T* centred = space.centred[side] + band.first_row * width;
  const bool finite = all_finite(space.terms_of(band), space.call.options.terms);
  const T scale = static_cast<T>(finite ? 4 * space.prescale(band, side) : NAN);
  T* tile = shared<WeightTile<T>>().entries;
  for (Index column = 0; column < band.n; column += kTile) {
    const Fragment<T> weights = weigh_tile<kOwn, kOther>(space, band, side, column);
    if (!space.call.gradient[side]) continue;
    T* out = static_cast<T*>(space.call.gradient[side]) + band.first_row * width;
    T totals[kQuad] = {};
    each_entry([&](int r, int c) { totals[r] += weights(r, c); });
#pragma unroll
    for (int r = 0; r < kQuad; ++r) totals[r] = sum_lanes<kRowLanes>(totals[r]);
    store_tile(tile, weights);
    __syncthreads();  // the tile of W is whole
    for (Index panel = band.way * kTile; panel < width; panel += space.ways[side] * kTile) {
      const Fragment<T> pulled = multiply_tile(Lines<T, true>(tile, kTile, 0, kTile),
                                               Lines<T, false>(centred + column * width, width, panel, width),
                                               lesser(Index{kTile}, band.n - column));
      each_inside(band.row, panel, band.n, width, [&](int r, int c, Index i, Index k) {
        const T share = (totals[r] * centred[i * width + k] - pulled(r, c)) * scale;
        out[i * width + k] = column ? out[i * width + k] + share : share;
      });
    }
  }
}

}  // namespace fk::FK_PATH
