// Stage 5: the tiles' sums are folded in float64, in a fixed order. The last block of a term makes its statistic, and
// the last term the problem's results, and what W needs before it is written: its constant and its scale.
#pragma once

#include "cuda/median.cuh"
#include "cuda/sums.cuh"

namespace fk::FK_PATH {

constexpr int kFoldsOfTileRow = kTile / kWarp;  // a block folds 32 rows, and its warps share their tiles

template <int kCount>
struct FoldedParts {
  double of[kCount][kWarps][kWarp];
};

FK_DEVICE int folded_row() { return static_cast<int>(blockIdx.x) * kWarp + lane(); }

// The slab's part of sum number `warp()` of `folded_row()`, in the first kCount warps.
template <int kCount, class T>
FK_DEVICE double fold_parts(const Workspace<T>& space, Slab slab, int term) {
  const int i = folded_row(), n = space.n();
  double totals[kCount] = {};
  const auto add = [&](const Tile& tile, bool mirrored) {
    const auto& parts = mirrored ? space.parts_of(tile, term).along_columns : space.parts_of(tile, term).along_rows;
#pragma unroll
    for (int sum = 0; sum < kCount; ++sum) totals[sum] += parts[sum][i % kTile];
  };
  if (i < n) each_tile_of_rows(space.cover, slab, space.problem(), n, i / kTile, add, warp(), kWarps);
  FoldedParts<kCount>& folded = shared<FoldedParts<kCount>>();
#pragma unroll
  for (int sum = 0; sum < kCount; ++sum) folded.of[sum][warp()][lane()] = totals[sum];
  __syncthreads();
  double total = 0;
  for (int w = 0; w < kWarps && warp() < kCount; ++w) total += folded.of[warp()][w][lane()];
  return total;
}

template <class T>
FK_DEVICE void add_totals(TileTotals<double>& to, const TileTotals<T>& part) {
#pragma unroll
  for (int at = 0; at < 8; ++at) to.sums.at[at] += part.sums.at[at];
#pragma unroll
  for (int at = 0; at < 4; ++at)
    to.bounds.at[at] = std::fmax(to.bounds.at[at], static_cast<double>(part.bounds.at[at]));
}

// The threads' totals together, for the whole block.
FK_DEVICE TileTotals<double> join_totals(const TileTotals<double>& own) {
  TileTotals<double>& joined = shared<TileTotals<double>>();
  offer_totals(own);
  __syncthreads();
  collect_totals(joined);
  __syncthreads();
  return joined;
}

template <class T>
FK_DEVICE TileTotals<double>* row_totals_of(const Workspace<T>& space, int term, int side) {
  return space.row_totals + (space.term_place(term) * 2 + side) * space.cover.rows;
}

// One launch of a pass. It runs for each side that has a W, since some of its sums differ between the sides.
struct Sweep {
  Pass pass;
  int side;
  bool is_first_side;  // which takes the sums that the sides share
  bool ends_pass;      // as the last side of the last slab
  bool is_last_pass;
};

// Folds the totals of the tile row that this block starts.
template <class T>
FK_DEVICE TileTotals<double> fold_totals(const Workspace<T>& space, Slab slab, int term, Sweep sweep) {
  const int p = folded_row() / kTile;
  TileTotals<double> totals{};
  WholeBlock{}.each(space.cover.reach, [&](Index t) {
    const Tile tile = space.tile(slab, p, static_cast<int>(t));
    if (tile.is_empty()) return;
    TileTotals<T> own = space.parts_of(tile, term).totals;
    // The library never multiplies an exact tile's W, so that has only to stay within the range of a float.
    if (space.holds(sweep.side, tile) == Holds::exact) own.bounds.at[kSlopeBound] *= T{0x1p-40};
    add_totals(totals, own);
  });
  totals = join_totals(totals);
  TileTotals<double>& stored = row_totals_of(space, term, sweep.side)[p];
  if (thread() == 0 && sweep.pass == Pass::statistics) stored = totals;
  if (thread() == 0 && sweep.pass == Pass::offsets) stored.sums.at[kVarianceBySlope] = totals.sums.at[kVarianceBySlope];
  return totals;
}

template <class T>
FK_DEVICE TileTotals<double> problem_totals(const Workspace<T>& space, int term, int side) {
  TileTotals<double> totals{};
  WholeBlock{}.each(blocks_of(space.n(), kTile),
                    [&](Index p) { add_totals(totals, row_totals_of(space, term, side)[p]); });
  return join_totals(totals);
}

// A term's W is (α l + β k + u_i + u_j + the variance's part) · ∂k/∂D. So Σ W∘D and a bound on it follow from the sums.
template <class T>
FK_DEVICE void measure_weights(const Workspace<T>& space, int number, int side) {
  const WholeBlock group;
  const Term<T>& term = space.term(number);
  const TermRows<T> rows = space.rows(number);
  const bool variance = space.call.options.statistic == Statistic::variance;
  const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
  const double* g = rows.sum(kSlopeSums + side);
  double by_offsets = 0, largest_u = 0, largest_e = 0, largest_b = 0;
  const auto raise = [](double& largest, double value) { largest = std::fmax(largest, std::abs(value)); };
  group.each(space.n(), [&](Index i) { by_offsets += u[i] * g[i], raise(largest_u, u[i]); });
  by_offsets = group.sum(by_offsets), largest_u = join_block<Larger>(largest_u);
  if (variance) {
    group.each(space.n(), [&](Index i) { raise(largest_e, e[i]), raise(largest_b, b[i]); });
    largest_e = join_block<Larger>(largest_e), largest_b = join_block<Larger>(largest_b);
  }
  const auto [sums, bounds] = problem_totals(space, number, side);
  if (!group.leads()) return;
  const double alpha = term.cross, beta = term.self[side];
  // A square that underflowed was under the least float.
  const double k = sqrt(bounds.at[kOwnBound] + Real<T>::kLeast), l = sqrt(bounds.at[kOtherBound] + Real<T>::kLeast);
  const Index at = space.term_place(number) * 2 + side;
  space.slopes[at] =
      2 * (alpha * sums.at[kOtherBySlope] + beta * sums.at[kOwnBySlope] + sums.at[kVarianceBySlope] + by_offsets);
  space.weight_bounds[at] = bounds.at[kSlopeBound] * (std::abs(alpha) * l + std::abs(beta) * k + 2 * largest_u +
                                                      2 * largest_e * (space.n() * l + largest_b));
}

// Each side's factor of M is β k + u_i + u_j. Without a y, the second is 1.
template <class T>
FK_DEVICE void bound_entries(const Workspace<T>& space, int number) {
  const TileTotals<double> totals = problem_totals(space, number, 0);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const T* u = space.rows(number).vector(kOffsetX + side);
    T largest = 0;
    WholeBlock{}.each(space.n(), [&](Index i) { largest = std::fmax(largest, std::abs(u[i])); });
    const double k = sqrt(totals.bounds.at[side ? kOtherBound : kOwnBound] + Real<T>::kLeast);
    const double bound = space.term(number).self[side] * k + 2 * join_block<Larger>(largest);
    if (thread() == 0) space.weight_bounds[2 * number + side] = side < space.sides || space.call.labels ? bound : 1;
  }
}

// The median's default gradient is a constant added to W: the one that makes Σ W∘D zero. The scale is the power of two
// that keeps the library's W under 2¹⁵.
template <class T>
FK_DEVICE void scale_weights(const Workspace<T>& space, int side) {
  const double distances = 2 * problem_totals(space, 0, side).sums.at[kDistances];
  if (thread() != 0) return;
  double moment = 0, bound = 0;
  for (int term = 0; term < space.call.options.terms; ++term) {
    moment += space.slopes[space.term_place(term) * 2 + side],
        bound += space.weight_bounds[space.term_place(term) * 2 + side];
  }
  const double constant = follows_variance(space.call, side) && distances > 0 ? -moment / distances : 0;
  const double scale =
      space.side[side].library ? lesser(0x1p14 * prescale_for(bound + std::abs(constant)), 0x1p126) : 1;
  space.state(side).weight_scale = static_cast<T>(scale);
  space.state(side).weight_constant = static_cast<T>(constant * scale);
}

template <class T>
FK_DEVICE void finish_problem(const Workspace<T>& space) {
  const Dependence& call = space.call;
  const WholeBlock group;
  const Index problem = space.problem(), first_row = space.slice().first_row;
  write_results(group, call, problem, &space.term(0), space.slopes + space.term_place(0) * 2, 1);
  if (call.owner)
    group.each(space.slice().room, [&](Index i) { call.owner[first_row + i] = space.first_problem + problem; });
  if (call.median_pairs && thread() < 2) {
    const Index pair = thread() < space.sides ? median_pair(space.state(thread()).search) : -1;
    write_median_pair(call.median_pairs + 4 * problem + 2 * thread(), pair, space.n(), space.places(),
                      space.first_row + first_row);
  }
#pragma unroll 1
  for (int side = 0; side < space.sides; ++side) {
    if (call.gradient[side]) scale_weights(space, side);
  }
}

template <class T>
FK_DEVICE void conclude_pass(const Workspace<T>& space, int number, Sweep sweep) {
  const WholeBlock group;
  const TermRows<T> rows = space.rows(number);
  Term<T>& term = space.term(number);
  if (sweep.pass == Pass::statistics) {
    statistics_from_sums(group, space.call, space.problem(), number, space.n(), space.norms(0), space.norms(1), rows,
                         term);
  } else if (sweep.pass == Pass::variance) {
    variance_from_products(group, space.call, space.problem(), number, space.n(), rows, term);
  } else {
    offsets_from_products(group, space.n(), rows, term);
  }
  if (!sweep.is_last_pass) return;
  __syncthreads();  // the term is written
#pragma unroll 1
  for (int side = 0; side < space.sides; ++side) {
    if (wants_weights(space.call, side)) measure_weights(space, number, side);
  }
  if (space.has_library_forms()) bound_entries(space, number);
  if (arrives_last(space.problem_tickets[space.problem()], space.call.options.terms)) finish_problem(space);
}

// Which of a term's rows gets a pass's line sum number `sum`, or −1 for none.
FK_DEVICE int row_sum_of(Sweep sweep, int sum) {
  if (sum < 2)
    return !sweep.is_first_side ? -1 : (sweep.pass == Pass::statistics ? kSumX : kProductX) + (sum ^ sweep.side);
  return sweep.pass == Pass::statistics ? kSlopeSums + sweep.side : sweep.pass == Pass::variance ? kSumCross : -1;
}

// The grid has the terms along y.
template <class T>
FK_KERNEL fold_sums(FK_ARGUMENT Workspace<T> space, Slab slab, Sweep sweep) {
  const int term = static_cast<int>(blockIdx.y), i = folded_row();
  const TermRows<T> rows = space.rows(term);
  const double total = fold_parts<kLineSums>(space, slab, term);
  const int which = warp() < kLineSums ? row_sum_of(sweep, warp()) : -1;
  if (which >= 0) rows.sum(which)[i] = slab.first ? rows.sum(which)[i] + total : total;
  if (slab.holds(i / kTile) && sweep.pass != Pass::variance) {
    const TileTotals<double> totals =
        blockIdx.x % kFoldsOfTileRow == 0 ? fold_totals(space, slab, term, sweep) : TileTotals<double>{};
    // The statistics need only the totals of these three, so a tile row's first row stands for all of it.
    if (warp() == 0 && sweep.pass == Pass::statistics && sweep.is_first_side) {
      const double pairs = lane() == 0 ? 2 : 0;
      rows.sum(kSumCross)[i] = pairs * totals.sums.at[kCross];
      rows.sum(kSquaresX + sweep.side)[i] = pairs * totals.sums.at[kOwnSquares];
      rows.sum(kSquaresY - sweep.side)[i] = pairs * totals.sums.at[kOtherSquares];
    }
  }
  if (sweep.ends_pass && arrives_last(space.term_tickets[space.term_place(term)], gridDim.x))
    conclude_pass(space, term, sweep);
}

template <class T>
Grid fold_grid(const Workspace<T>& space, int terms = 1) {
  return {Index{space.cover.rows} * kFoldsOfTileRow, terms, space.problems};
}

template <class T>
void sum_slab(const Runtime& runtime, const Workspace<T>& space, Slab slab, Pass pass, bool is_last_pass) {
  const int terms = space.call.options.terms;
  auto sum = pass == Pass::variance ? sum_tiles<General<T>, Pass::variance> : sum_tiles<General<T>, Pass::offsets>;
  if (pass == Pass::statistics)
    with_family(space, [&](auto family) { sum = sum_tiles<decltype(family), Pass::statistics>; });
  const int last = pass != Pass::variance && wants_weights(space.call, 1),
            first = last && !wants_weights(space.call, 0);
  for (int side = first; side <= last; ++side) {
    const Sweep sweep{pass, side, side == first, side == last && slab.holds(space.cover.rows - 1), is_last_pass};
    launch(runtime, sum, space.tile_grid(slab, terms), space, slab, side);
    launch(runtime, fold_sums<T>, fold_grid(space, terms), space, slab, sweep);
  }
}

}  // namespace fk::FK_PATH
