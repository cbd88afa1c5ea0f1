// Stage 3: row sums of the kernels for every scale, from one visit to each tile.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

// Adds kCount quantities over a tile's entries above the diagonal to its rows' and its columns' sums. Within a tile
// they are carried in T, and across tiles in double. `entry(r, c, mask, to_row, to_column)` adds one vector's share.
template <class T, int kCount, class Entry>
FK_INLINE void sum_tile(Tile tile, double* const (&sums)[kCount], Entry entry) {
  using V = Vector<T>;
  constexpr int lanes = kLanes<T>;
  V columns[kTile / lanes][kCount] = {};
  with_mask<T>(tile, true, [&](const auto& mask) {
    for (int first = 0; first < tile.rows; first += lanes) {
      V rows[kCount][lanes];
      for (int r = first; r < first + lanes; ++r) {
        V row[kCount] = {};
        for (int c = tile.diagonal() ? first : 0; c < tile.columns && r < tile.rows; c += lanes) {
          entry(r, c, mask, row, columns[c / lanes]);
        }
        for (int which = 0; which < kCount; ++which) rows[which][r - first] = row[which];
      }
      for (int which = 0; which < kCount; ++which) {
        add_lanes<T>(sums[which] + tile.row + first, sum_each<T>(rows[which]));
      }
    }
  });
  for (int c = 0; c < tile.columns; c += lanes) {
    for (int which = 0; which < kCount; ++which) add_lanes<T>(sums[which] + tile.column + c, columns[c / lanes][which]);
  }
}

// Clears the sums `first` to `last`, then calls body(tile, x's entries, y's entries, term, part).
template <class T, class Body>
FK_INLINE void sweep(Team team, const Workspace<T>& space, Sum first, Sum last, Body body) {
  const int terms = space.call.options.terms;
  team.each(space.parts, [&](Index part) {
    for (int term = 0; term < terms; ++term) {
      std::fill(space.rows(term).sum(first, part), space.rows(term).sum(last + 1, part), 0.0);
    }
    space.each_tile_of(team, part, [&](Tile tile, const T* x, const T* y) {
      for (int term = 0; term < terms; ++term) body(tile, x, y, term, part);
    });
  });
}

template <Kernel kX, Kernel kY, class T>
void sum_rows(Team team, const Workspace<T>& space) {
  using V = Vector<T>;
  sweep(team, space, kSumX, kSquaresY, [&](Tile tile, const T* x, const T* y, int term, Index part) {
    const Radial<T> x_radial = space.terms[term].radial[0], y_radial = space.terms[term].radial[1];
    const TermRows<T> rows = space.rows(term);
    double* const sums[] = {rows.sum(kSumX, part), rows.sum(kSumY, part), rows.sum(kSumCross, part)};
    V x_squares{}, y_squares{};
    sum_tile<T>(tile, sums, [&](int r, int c, const auto& mask, V* row, V* column) {
      const V k = mask(r, c, evaluate<kX>(x_radial, load(x + r * kTile + c)).value);
      const V l = mask(r, c, evaluate<kY>(y_radial, load(y + r * kTile + c)).value);
      row[0] += k, row[1] += l, row[2] += k * l;
      column[0] += k, column[1] += l, column[2] += k * l;
      x_squares += k * k, y_squares += l * l;
    });
    // Only the totals of the squares matter, so one row takes the whole tile's.
    rows.sum(kSquaresX, part)[tile.row] += 2.0 * sum_lanes<T>(x_squares);
    rows.sum(kSquaresY, part)[tile.row] += 2.0 * sum_lanes<T>(y_squares);
  });
}

// body(first, last) for each class's range in `by_class`.
template <class T, class Body>
FK_INLINE void each_class(const Workspace<T>& space, Body body) {
  const Index *labels = space.sides[1].labels, *end = space.by_class + space.slice.n;
  for (const Index *first = space.by_class, *last; first < end; first = last) {
    last = std::find_if(first, end, [&](Index row) { return labels[row] != labels[*first]; });
    body(first, last);
  }
}

// With labels, b counts a row's classmates and La sums a over them. So one sweep gives the variance all it needs.
template <Kernel kX, class T>
void sum_rows_and_products(Team team, const Workspace<T>& space) {
  using V = Vector<T>;
  T* b = space.rows(0).vector(kRowY);
  team.once([&] {
    const Index* labels = space.sides[1].labels;
    std::iota(space.by_class, space.by_class + space.slice.n, 0);
    std::sort(space.by_class, space.by_class + space.slice.n, [&](Index i, Index j) { return labels[i] < labels[j]; });
    each_class(space, [&](const Index* first, const Index* last) {
      for (const Index* row = first; row < last; ++row) b[*row] = static_cast<T>(last - first - 1);
    });
  });
  sweep(team, space, kSumX, kProductY, [&](Tile tile, const T* x, const T* same, int term, Index part) {
    const Radial<T> radial = space.terms[term].radial[0];
    const TermRows<T> rows = space.rows(term);
    double* const sums[] = {rows.sum(kSumX, part), rows.sum(kSumCross, part), rows.sum(kProductX, part)};
    const T *row_b = b + tile.row, *column_b = b + tile.column;
    V squares{};
    sum_tile<T>(tile, sums, [&](int r, int c, const auto& mask, V* row, V* column) {
      const V k = mask(r, c, evaluate<kX>(radial, load(x + r * kTile + c)).value), l = load(same + r * kTile + c);
      row[0] += k, row[1] += k * l, row[2] += k * load(column_b + c);
      column[0] += k, column[1] += k * l, column[2] += k * row_b[r];
      squares += k * k;
    });
    rows.sum(kSquaresX, part)[tile.row] += 2.0 * sum_lanes<T>(squares);
  });
  team.each(space.call.options.terms, [&](Index term) {
    const TermRows<T> rows = space.rows(term);
    each_class(space, [&](const Index* first, const Index* last) {
      double total = 0;
      for (const Index* row = first; row < last; ++row) total += rows.fold(kSumX, *row);
      for (const Index* row = first; row < last; ++row) {
        rows.sum(kProductY)[*row] = total - rows.fold(kSumX, *row);
        rows.sum(kSumY)[*row] = rows.sum(kSquaresY)[*row] = static_cast<double>(last - first - 1);
      }
    });
  });
}

// K'·(one row vector) and L'·(another).
template <Kernel kX, Kernel kY, class T>
void multiply_rows(Team team, const Workspace<T>& space, RowVector for_x, RowVector for_y) {
  using V = Vector<T>;
  sweep(team, space, kProductX, kProductY, [&](Tile tile, const T* x, const T* y, int term, Index part) {
    const Radial<T> x_radial = space.terms[term].radial[0], y_radial = space.terms[term].radial[1];
    const TermRows<T> rows = space.rows(term);
    const T *u = rows.vector(for_x), *v = rows.vector(for_y);
    double* const sums[] = {rows.sum(kProductX, part), rows.sum(kProductY, part)};
    sum_tile<T>(tile, sums, [&](int r, int c, const auto& mask, V* row, V* column) {
      const V k = mask(r, c, evaluate<kX>(x_radial, load(x + r * kTile + c)).value);
      const V l = mask(r, c, evaluate<kY>(y_radial, load(y + r * kTile + c)).value);
      row[0] += k * load(u + tile.column + c), row[1] += l * load(v + tile.column + c);
      column[0] += k * u[tile.row + r], column[1] += l * v[tile.row + r];
    });
  });
}

template <Kernel kX, Kernel kY, class T>
void compute_statistics(Team team, const Workspace<T>& space) {
  const Dependence& call = space.call;
  const Index problem = space.slice.problem, n = space.slice.n;
  const auto each_term = [&](auto body) {
    team.each(call.options.terms,
              [&](Index term) { body(static_cast<int>(term), space.rows(term), space.terms[term]); });
  };
  const bool one_sweep = call.labels && call.options.statistic == Statistic::variance;
  one_sweep ? sum_rows_and_products<kX>(team, space) : sum_rows<kX, kY>(team, space);
  each_term([&](int number, TermRows<T> rows, Term<T>& term) {
    statistics_from_sums(OneThread{}, call, problem, number, n, space.sides[0].norms, space.sides[1].norms, rows, term);
  });
  if (call.options.statistic != Statistic::variance) return;
  if (!one_sweep) multiply_rows<kX, kY>(team, space, kRowY, kRowX);
  each_term([&](int number, TermRows<T> rows, Term<T>& term) {
    variance_from_products(OneThread{}, call, problem, number, n, rows, term);
  });
  if (!wants_gradient(call)) return;
  multiply_rows<kX, kY>(team, space, kInfluence, kInfluence);
  each_term([&](int, TermRows<T> rows, Term<T>& term) { offsets_from_products(OneThread{}, n, rows, term); });
}

}  // namespace fk::FK_PATH
