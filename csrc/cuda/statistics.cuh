// Stage 3: row sums of the kernels, and the statistics from them.
//
// A block takes one term and part of a band. It keeps that part's sums in registers while it sweeps, and alone writes
// them, so there are no floating atomics and every run gives the same bits. The last block of a band folds its parts.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// What a pass sums, and what is made of the sums: K'1, L'1 and their like; then K'b and L'a; then K'e and L'e.
enum class Pass { statistics, variance, offsets };

template <Pass kPass, class T>
FK_DEVICE void reduce_rows(const Workspace<T>& space, const Slice& slice, int number) {
  const TermRows<T> rows = space.rows(slice, number);
  Term<T>& term = space.terms_of(slice)[number];
  if constexpr (kPass == Pass::statistics) {
    statistics_from_sums(WholeBlock{}, space.call, slice.problem, number, slice.n, space.norms[0] + slice.first_row,
                         space.norms[1] + slice.first_row, rows, term);
  } else if constexpr (kPass == Pass::variance) {
    variance_from_products(WholeBlock{}, space.call, slice.problem, number, slice.n, rows, term);
  } else {
    offsets_from_products(WholeBlock{}, slice.n, rows, term);
  }
}

template <Pass kPass, Kernel kX, Kernel kY, class T>
FK_TILE_KERNEL(T)
sum_rows(FK_ARGUMENT Workspace<T> space, Panel panel) {
  constexpr int count = kPass == Pass::statistics ? kProductX : 2,
                first = kPass == Pass::statistics ? kSumX : kProductX;
  const int terms = space.call.options.terms;
  const PanelBand band(space.table, panel, space.parts * terms);
  const int number = static_cast<int>(band.way % terms), part = static_cast<int>(band.way / terms);
  const Radial<T> x_radial = space.terms_of(band)[number].radial[0], y_radial = space.terms_of(band)[number].radial[1];
  const TermRows<T> rows = space.rows(band, number);
  T sums[kQuad][count] = {};
  for (Index column_band = panel.first_band + part; column_band < band.end_column; column_band += space.parts) {
    const Fragment<T> x = entries_of(space, band, panel, 0, band.band, column_band);
    const Fragment<T> y = entries_of(space, band, panel, 1, band.band, column_band);
    const int last_column = last_line(column_band * kTile, band.n) - fragment_column();
    const int diagonal = column_band == band.band ? fragment_row() - fragment_column() : -kTile;
    each_entry([&](int r, int c) {
      if (c > last_column || c - r == diagonal) return;
      const T k = evaluate<kX>(x_radial, x(r, c)).value, l = evaluate<kY>(y_radial, y(r, c)).value;
      if constexpr (kPass == Pass::statistics) {
        sums[r][kSumX] += k, sums[r][kSumY] += l, sums[r][kSumCross] += k * l;
        sums[r][kSquaresX] += k * k, sums[r][kSquaresY] += l * l;
      } else {
        const Index j = column_band * kTile + fragment_column() + c;
        sums[r][0] += k * rows.vector(kPass == Pass::variance ? kRowY : kInfluence)[j];
        sums[r][1] += l * rows.vector(kPass == Pass::variance ? kRowX : kInfluence)[j];
      }
    });
  }
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    const Index i = band.row() + fragment_row() + r;
#pragma unroll
    for (int which = 0; which < count; ++which) {
      const T sum = sum_lanes<kRowLanes>(sums[r][which]);
      double* total = rows.sum(first + which, part) + i;
      if (fragment_column() == 0 && i < band.n) *total = panel.first_band ? *total + sum : sum;
    }
  }
  if (band.band >= panel.end_band) return;  // later panels add to these rows
  if (space.parts > 1) {
    if (!arrives_last(space.band_tickets[(band.first_band + band.band) * terms + number], 1, space.parts)) return;
    WholeBlock{}.each(count * kTile, [&](Index task) {
      const Index i = band.row() + task % kTile;
      if (i >= band.n) return;
      double total = 0;
      for (int other = 0; other < space.parts; ++other) total += rows.sum(first + task / kTile, other)[i];
      rows.sum(first + task / kTile)[i] = total;
    });
  }
  if (arrives_last(space.term_tickets[band.problem * terms + number], 1, band.bands()))
    reduce_rows<kPass>(space, band, number);
}

template <Pass kPass, Kernel kX, Kernel kY, class T>
void sum_panel(const Runtime& runtime, const Workspace<T>& space, const Panel& panel) {
  const Index blocks = PanelBand::count(space.table, panel) * space.parts * space.call.options.terms;
  launch(runtime, sum_rows<kPass, kX, kY, T>, blocks, space, panel);
}

}  // namespace fk::FK_PATH
