// Stage 3: row sums of the kernels for every scale, from one visit to each tile.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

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

template <class T>
void sum_rows(Team team, const Workspace<T>& space) {
  sweep(team, space, kSumX, kSquaresY, [&](Tile tile, const T* x, const T* y, int term, Index part) {
    const TermRows<T> rows = space.rows(term);
    RowSums<T> a(tile, rows.sum(kSumX, part)), b(tile, rows.sum(kSumY, part)), p(tile, rows.sum(kSumCross, part));
    Vector<T> x_squares{}, y_squares{};
    StripBuffer<T> k, l;
    each_strip<T>(tile, [&](Strip<T> strip) {
      space.evaluate(term, 0, strip, x, k);
      space.evaluate(term, 1, strip, y, l);
      a.add_with_squares(strip, k, x_squares);
      b.add_with_squares(strip, l, y_squares);
      p.add(strip, [&](int r, int c) { return k(r, c) * l(r, c); });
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
template <class T>
void sum_rows_and_products(Team team, const Workspace<T>& space) {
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
    const TermRows<T> rows = space.rows(term);
    RowSums<T> a(tile, rows.sum(kSumX, part)), p(tile, rows.sum(kSumCross, part)), kb(tile, rows.sum(kProductX, part));
    Vector<T> squares{};
    StripBuffer<T> k;
    each_strip<T>(tile, [&](Strip<T> strip) {
      space.evaluate(term, 0, strip, x, k);
      a.add_with_squares(strip, k, squares);
      p.add(strip, [&](int r, int c) { return k(r, c) * load(strip.of(same) + r * kTile + c); });
      kb.add_product(strip, k, b);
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
template <class T>
void multiply_rows(Team team, const Workspace<T>& space, RowVector for_x, RowVector for_y) {
  sweep(team, space, kProductX, kProductY, [&](Tile tile, const T* x, const T* y, int term, Index part) {
    const TermRows<T> rows = space.rows(term);
    StripBuffer<T> kernel;
    for (int side = 0; side < 2; ++side) {
      RowSums<T> products(tile, rows.sum(kProductX + side, part));
      each_strip<T>(tile, [&](Strip<T> strip) {
        space.evaluate(term, side, strip, side ? y : x, kernel);
        products.add_product(strip, kernel, rows.vector(side ? for_y : for_x));
      });
    }
  });
}

template <class T>
void compute_statistics(Team team, const Workspace<T>& space) {
  const Dependence& call = space.call;
  const Index problem = space.slice.problem, n = space.slice.n;
  const auto each_term = [&](auto body) {
    team.each(call.options.terms,
              [&](Index term) { body(static_cast<int>(term), space.rows(term), space.terms[term]); });
  };
  const bool one_sweep = call.labels && call.options.statistic == Statistic::variance;
  one_sweep ? sum_rows_and_products(team, space) : sum_rows(team, space);
  each_term([&](int number, TermRows<T> rows, Term<T>& term) {
    statistics_from_sums(OneThread{}, call, problem, number, n, space.sides[0].norms, space.sides[1].norms, rows, term);
  });
  if (call.options.statistic != Statistic::variance) return;
  if (!one_sweep) multiply_rows(team, space, kRowY, kRowX);
  each_term([&](int number, TermRows<T> rows, Term<T>& term) {
    variance_from_products(OneThread{}, call, problem, number, n, rows, term);
  });
  if (!wants_gradient(call)) return;
  multiply_rows(team, space, kInfluence, kInfluence);
  each_term([&](int, TermRows<T> rows, Term<T>& term) { offsets_from_products(OneThread{}, n, rows, term); });
}

}  // namespace fk::FK_PATH
