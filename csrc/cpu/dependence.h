// The tile pipeline: distances, median, statistics, weights, gradient.
#pragma once

#include "cpu/centred.h"
#include "cpu/gradient.h"
#include "cpu/neighbours.h"
#include "cpu/statistics.h"
#include "cpu/vectors.h"

namespace fk::FK_PATH {

template <class T>
void prepare_side(Team team, Workspace<T>& space, int number) {
  const Dependence& call = space.call;
  Side<T>& side = space.sides[number];
  side.prepare(team);
  Index pair = -1;
  const bool has_bandwidth = side.rows.width && kind_of(side.kernel).has_bandwidth && side.spread.finite;
  if (has_bandwidth && call.options.median[number] && side.spread.mean_norm > 0) {
    side.spread.median = space.median.find(team, side, space.scratch(team, 0), space.scratch(team, 1));
    if (call.median_pairs && side.spread.median > 0) pair = space.median.first_pair(team, side, space.scratch(team, 0));
  }
  if (!call.median_pairs || team.rank != 0) return;
  const Slice& slice = space.slice;
  write_median_pair(call.median_pairs + 4 * slice.problem + 2 * number, pair, slice.n, slice.places, slice.start);
}

template <class T>
void fill_with_nan(const Workspace<T>& space) {
  const Index n = space.slice.n;
  const auto fill = [n, places = space.slice.places](auto matrix, Index width) {
    for (Index i = 0; i < n && matrix.data; ++i) {
      for (Index k = 0; k < width; k += kLanes<T>)
        store(matrix.at(place_of(places, i), k), filled<Vector<T>>(T{NAN}), width - k);
    }
  };
  for (int side = 0; side < 2; ++side) {
    space.gradients[side].template visit<true>([&](auto matrix) { fill(matrix, space.call.width[side]); });
  }
  fill(Matrix<T>::row_major(space.call.centred, space.slice.start, n), n);
}

template <class T>
void solve_dependence(Team team, Workspace<T>& space) {
  const Dependence& call = space.call;
  const Slice& slice = space.slice;
  const int terms = call.options.terms;
  for (int side = 0; side < 2; ++side) prepare_side(team, space, side);
  if (call.options.statistic == Statistic::neighbours) return find_neighbours(team, space);
  team.once([&] {
    const Spread spreads[] = {space.sides[0].spread, space.sides[1].spread};
    for (int term = 0; term < terms; ++term)
      space.terms[term] = make_term<T>(call, slice.problem, term, slice.n, spreads);
    for (Index vector = 0; vector < terms * kRowVectors; ++vector) {  // the padding, which masks multiply by zero
      std::fill_n(space.vectors + vector * space.stride + slice.n, space.stride - slice.n, T{0});
    }
    std::fill_n(space.slopes, space.slots * terms * 2, 0.0);
  });
  clear_unkept_rows(team, space);
  const bool finite = all_finite(space.terms, terms);
  if (finite) {
    compute_statistics(team, space);
    if (wants_gradient(call)) compute_gradients(team, space);
    if (call.centred) write_centred(team, space);
    if (multiplies_vectors(call)) multiply_vectors(team, space);
  }
  team.once([&] {
    write_results(OneThread{}, call, slice.problem, space.terms, space.slopes, space.slots);
    if (!finite) fill_with_nan(space);
    if (call.owner) std::fill_n(call.owner + slice.start, slice.room, slice.problem);
  });
}

template <class T>
void run_dependence(const Dependence& call, const Slices& slices, const Runtime& runtime) {
  const auto work = [&](const Slice& slice) {
    const Index widths = slice.layers[0].width + slice.layers[1].width;
    return (slice.n + 32.0) * (slice.n + 32) * (widths + (64.0 + call.vectors.count) * call.options.terms);
  };
  run_batch(
      slices.all, runtime, work,
      [&](const Slice& slice, Arena& arena, int threads) {
        return Workspace<T>(arena, call, slice, threads, runtime.tile_budget);
      },
      [](Workspace<T>& space, Team team) { solve_dependence(team, space); });
}

}  // namespace fk::FK_PATH
