// Stage 3: row sums of the kernels for every scale, from one visit to each tile.
//
// A block sweeps part of a band from side to side and owns that part of its sums, so there are no floating atomics
// and every run gives the same bits.
#pragma once

#include "cuda/distances.cuh"

namespace fk::FK_PATH {

template <class T>
FK_KERNEL make_terms(FK_ARGUMENT Workspace<T> space) {
  const Slice slice = space.table.slices[block()];
  const WholeBlock group;
  Spread spreads[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side >= space.sides) break;
    const SideState& state = space.state(slice.problem, side);
    double part = 0;
    group.each(slice.n, [&](Index i) { part += space.norms[side][slice.first_row + i]; });
    const double mean_norm = group.sum(part) / slice.n;
    const T median = bits_as<T>(static_cast<typename Real<T>::Bits>(state.prefix));
    spreads[side] = {space.prescale(slice, side), mean_norm, median, mean_norm < INFINITY};
  }
  group.each(space.call.options.terms, [&](Index term) {
    space.terms_of(slice)[term] = make_term<T>(space.call, slice.problem, static_cast<int>(term), slice.n, spreads);
  });
}

// Adds kCount sums from `first` on. `entry(term's rows, j, K'_ij, L'_ij, sums)` adds one entry's share of a row's.
template <Kernel kX, Kernel kY, int kCount, class T, class Entry>
FK_DEVICE void sweep(const Workspace<T>& space, Sum first, Entry entry) {
  const Band band(space.table, space.parts);
  const int terms = space.call.options.terms;
  const bool writes = fragment_column() == 0;  // the same thread clears a row's sums and adds to them
  for (int term = 0; term < terms && writes; ++term) {
    for (Index i = band.row + fragment_row(); i < lesser(band.n, band.row + fragment_row() + kQuad); ++i) {
      for (int which = 0; which < kCount; ++which) space.rows(band, term).sum(first + which, band.way)[i] = 0;
    }
  }
  for (Index column = band.way * kTile; column < band.n; column += Index{space.parts} * kTile) {
    const Fragment<T> x = entries_of(space, band, 0, band.row, column),
                      y = entries_of(space, band, 1, band.row, column);
    for (int term = 0; term < terms; ++term) {
      const Radial<T> x_radial = space.terms_of(band)[term].radial[0], y_radial = space.terms_of(band)[term].radial[1];
      const TermRows<T> rows = space.rows(band, term);
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        const Index i = band.row + fragment_row() + r;
        T sums[kCount] = {};
#pragma unroll
        for (int c = 0; c < kQuad; ++c) {
          const Index j = column + fragment_column() + c;
          if (j >= band.n || j == i) continue;
          entry(rows, j, evaluate<kX>(x_radial, x(r, c)).value, evaluate<kY>(y_radial, y(r, c)).value, sums);
        }
#pragma unroll
        for (int which = 0; which < kCount; ++which) {
          const T sum = sum_lanes<kRowLanes>(sums[which]);
          if (writes && i < band.n) rows.sum(first + which, band.way)[i] += sum;
        }
      }
    }
  }
}

template <Kernel kX, Kernel kY, class T>
FK_LARGE_KERNEL sum_rows(FK_ARGUMENT Workspace<T> space) {
  sweep<kX, kY, 5>(space, kSumX, [](const TermRows<T>&, Index, T k, T l, T* sums) {
    sums[kSumX] += k;
    sums[kSumY] += l;
    sums[kSumCross] += k * l;
    sums[kSquaresX] += k * k;
    sums[kSquaresY] += l * l;
  });
}

// K'·(one row vector) and L'·(another).
template <Kernel kX, Kernel kY, class T>
FK_LARGE_KERNEL multiply_rows(FK_ARGUMENT Workspace<T> space, RowVector for_x, RowVector for_y) {
  sweep<kX, kY, 2>(space, kProductX, [=](const TermRows<T>& rows, Index j, T k, T l, T* sums) {
    sums[0] += k * rows.vector(for_x)[j];
    sums[1] += l * rows.vector(for_y)[j];
  });
}

enum class Stage { statistics, variance, offsets };

// One block for each term of each problem.
template <Stage kStage, class T>
FK_KERNEL reduce_rows(FK_ARGUMENT Workspace<T> space) {
  const Slice slice = space.table.slices[block() / space.call.options.terms];
  const int number = static_cast<int>(block() % space.call.options.terms);
  const TermRows<T> rows = space.rows(slice, number);
  Term<T>& term = space.terms_of(slice)[number];
  if constexpr (kStage == Stage::statistics) {
    statistics_from_sums(WholeBlock{}, space.call, slice.problem, number, slice.n, space.norms[0] + slice.first_row,
                         space.norms[1] + slice.first_row, rows, term);
  } else if constexpr (kStage == Stage::variance) {
    variance_from_products(WholeBlock{}, space.call, slice.problem, number, slice.n, rows, term);
  } else {
    offsets_from_products(WholeBlock{}, slice.n, rows, term);
  }
}

template <Kernel kX, Kernel kY, class T>
void compute_statistics(const Runtime& runtime, const Workspace<T>& space) {
  const Slice& total = space.table.total;
  const Index sweeps = total.first_band * space.parts, terms = total.problem * space.call.options.terms;
  launch(runtime, make_terms<T>, total.problem, space);
  launch(runtime, sum_rows<kX, kY, T>, sweeps, space);
  launch(runtime, reduce_rows<Stage::statistics, T>, terms, space);
  if (space.call.options.statistic != Statistic::variance) return;
  launch(runtime, multiply_rows<kX, kY, T>, sweeps, space, kRowY, kRowX);
  launch(runtime, reduce_rows<Stage::variance, T>, terms, space);
  if (!wants_gradient(space.call)) return;
  launch(runtime, multiply_rows<kX, kY, T>, sweeps, space, kInfluence, kInfluence);
  launch(runtime, reduce_rows<Stage::offsets, T>, terms, space);
}

}  // namespace fk::FK_PATH
