// The linear kernel in feature space, second half: from the moments to the statistic and its gradient.
//
// For a side p with kernel K, row sums k and the other side's L and l, the gradient is 2 Σ_j (∂f/∂K_ij) p_j. For a
// light row that is z_i M, one more product by the device, plus u_i S + Σ u_j p_j, less the pair of i with itself.
#pragma once

#include "common/moments.h"

namespace fk::FK_PATH {

// What a device's other work costs, in the time of one multiply-add of its product.
struct LinearCosts {
  double tile_product;  // a multiply-add of the tiles'
  double pair;          // the rest of the tiles' work, for each pair of rows
  double element;       // reading, packing and writing, for each number of the input
  double moment;        // for each entry of C
};

// Whether feature space serves the call, and costs less than tiles on these problems.
inline bool suits_feature_space(const Dependence& call, const Batch& batch, LinearCosts costs) {
  constexpr double kLeastRows = 128;  // below which both ways cost little but their launches
  const Statistic statistic = call.options.statistic;
  const bool is_cka = statistic == Statistic::cka;
  if (call.options.kernel != Kernel::linear || !(is_cka || statistic == Statistic::hsic)) return false;
  if (!call.input[1] || call.factors || call.bandwidth_gradient) return false;
  double saving = 0, most_rows = 0;
  for (Index problem = 0; problem < batch.count(); ++problem) {
    const double n = batch.size(problem);
    const double x = layer_of(call, 0, problem, 0).width, y = layer_of(call, 1, problem, 0).width;
    const double x_pulled = call.gradient[0] ? x : 0, y_pulled = call.gradient[1] ? y : 0;
    const double moments = is_cka ? (x + y) * (x + y) / 2 : x * y;
    const double weights = is_cka ? (x + y) * (x_pulled + y_pulled) : y * x_pulled + x * y_pulled;
    saving += n * n / 2 * (costs.tile_product * (x + y + 2 * (x_pulled + y_pulled)) + costs.pair);
    saving -= n * (moments + weights + costs.element * (x + y + kExtras)) + costs.moment * moments;
    most_rows = greater(most_rows, n);
  }
  return most_rows >= kLeastRows && saving > 0;
}

// One problem's sums, in double. "Its kernel" is a side's Gram matrix, less its diagonal in the unbiased estimate.
template <class Work, class T = typename Work::Real>
struct LinearSums {
  const Work& work;
  const JointColumns& columns;
  Index problem;
  int probes;
  bool unbiased;

  FK_DEVICE LinearSums(const Work& work, Index problem)
      : work(work),
        columns(work.columns),
        problem(problem),
        probes(work.states[problem].probes),
        unbiased(work.call.options.unbiased) {}

  // The sum of `term(a probe's number)` from this one on. From 1, that is over the heavy rows.
  template <class Summand>
  FK_DEVICE double over_probes(int first, Summand term) const {
    double total = 0;
    FK_UNROLL(1)
    for (int number = first; number < probes; ++number) total += term(number);
    return total;
  }

  FK_DEVICE double probe(int number, Index column) const { return work.probe(problem, number)[column]; }
  FK_DEVICE double dot(Index row, int side, int number) const { return work.dots_of(problem, row, side)[number]; }
  FK_DEVICE double squares(Index row, int side) const { return dot(row, side, kProbes); }
  FK_DEVICE double column_total(Index column) const {
    return over_probes(0, [&](int number) { return probe(number, column); });
  }

  // A side's kernel between a heavy row and a probe, and that row's whole sum.
  FK_DEVICE double heavy_entry(int side, int heavy, int number) const {
    return unbiased && heavy == number ? 0 : dot(columns.total() + heavy, side, number);
  }
  FK_DEVICE double heavy_row_sum(int side, int heavy) const {
    return over_probes(0, [&](int number) { return heavy_entry(side, heavy, number); });
  }

  // Over the light rows: the diagonal that a side's kernel leaves out, times one column of Z.
  FK_DEVICE double by_diagonal(int side, Index column) const {
    if (!unbiased) return 0;
    const int owner = column >= columns.first(1);
    const Index extra = column - columns.extra(0);
    if (!owner && extra >= 0) return work.extra_moments[(problem * kExtras + kNormX + side) * kExtras + extra];
    return work.moment_row(problem, owner, columns.extra(kNormX + side))[column - columns.first(owner)];
  }

  // The same of that kernel's row sums.
  FK_DEVICE double by_row_sums(int side, Index column) const {
    return over_probes(0, [&](int number) { return dot(column, side, number); }) - by_diagonal(side, column);
  }

  FK_DEVICE double kernel_total(int side) const {
    return by_row_sums(side, columns.extra(kOnes)) +
           over_probes(1, [&](int heavy) { return heavy_row_sum(side, heavy); });
  }
};

// One task for each problem.
struct ConcludeLinear {
  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index) {
    const Options& options = work.call.options;
    const LinearSums<Work> sums(work, problem);
    const double n = static_cast<double>(work.placements[problem].n);
    const Estimator estimator(n, options.unbiased);
    const Paired cross = pair_up(group, sums, estimator, 0, 1);
    const auto with_itself = [&](int side) {
      return work.columns.has_own ? pair_up(group, sums, estimator, side, side) : Paired{1, 0, 0};
    };
    const Paired own[2] = {with_itself(0), with_itself(1)};
    if (!group.leads()) return;

    LinearState<T>& state = work.states[problem];
    double self[2], unit[2];
    FK_UNROLL(2)
    for (int side = 0; side < 2; ++side) {
      const double noise = 32 * Real<T>::kEpsilon * own[side].energy;  // a centred kernel under it counts as zero
      self[side] = own[side].hsic * estimator.m0 > noise ? own[side].hsic : 0;
      unit[side] = 1 / (static_cast<double>(state.prescale[side]) * state.prescale[side]);
    }
    const Reduction f = reduce(options, unit, 0, n, cross.hsic, self);
    static_cast<T*>(work.call.result)[problem] = static_cast<T>(state.finite ? options.terms * f.value : NAN);
    const double weight = options.terms * cotangent<T>(work.call, problem, 0, 0) / estimator.m0;
    FK_UNROLL(2)
    for (int side = 0; side < 2; ++side) {
      const double alpha = weight * f.by_cross, beta = 2 * weight * f.by_self[side];
      const double bound = std::abs(alpha) * cross.bound + std::abs(beta) * own[side].bound;
      const double scale = bound > 0 ? 1 / bound : 1;
      state.cross[side] = alpha * scale, state.self[side] = beta * scale;
      state.offset[side] =
          estimator.centring(scale * (alpha * sums.kernel_total(1 - side) + beta * sums.kernel_total(side)), 0);
      state.unscale[side] = static_cast<T>(state.finite ? 2 * state.prescale[side] / scale : NAN);
    }
    state.inverse_m1 = 1 / estimator.m1;
  }

 private:
  struct Paired {
    double hsic;
    double energy;  // the sum of the products of the two kernels' entries, with the light rows' diagonal
    double bound;   // on an entry of these sides' moments, over all the rows
  };

  template <class Group, class Sums>
  static FK_DEVICE Paired pair_up(Group group, const Sums& sums, const Estimator& estimator, int p, int q) {
    const JointColumns& columns = sums.columns;
    double squares = 0, with_heavy = 0, row_sums = 0, heavy_bound = 0;
    group.each(columns.width[p], [&](Index k) {
      const Index column = columns.first(p) + k;
      squares += sums.squares(column, q);
      with_heavy +=
          2 * sums.over_probes(1, [&](int heavy) { return sums.probe(heavy, column) * sums.dot(column, q, heavy); });
      row_sums += sums.column_total(column) * sums.by_row_sums(q, column);
    });
    group.each(sums.probes - 1, [&](Index number) {
      const int heavy = 1 + static_cast<int>(number);
      with_heavy += sums.over_probes(
          1, [&](int other) { return sums.heavy_entry(p, heavy, other) * sums.heavy_entry(q, heavy, other); });
      row_sums += sums.heavy_row_sum(p, heavy) * sums.heavy_row_sum(q, heavy);
      heavy_bound += sqrt(sums.squares(columns.total() + heavy, p) * sums.squares(columns.total() + heavy, q));
    });
    squares = group.sum(squares);
    const Index norm = columns.extra(kNormX + p);
    const double energy = squares + group.sum(with_heavy);
    row_sums = group.sum(row_sums) - (sums.unbiased ? sums.by_row_sums(q, norm) : 0);
    return {estimator.hsic(energy - sums.by_diagonal(q, norm), sums.kernel_total(p) * sums.kernel_total(q), row_sums),
            energy, sqrt(squares) + group.sum(heavy_bound)};
  }
};

template <class Runner, class Work>
void queue_statistic(const Runner& runner, const Work& work) {
  runner.template wholes<FoldMoments>(work, work.problems, FoldMoments::tasks(work.columns));
  runner.template rows<MultiplyProbes>(work, work.problems, work.columns.total() + kProbes);
  runner.template wholes<ConcludeLinear>(work, work.problems, 1);
}

// Writes one row of a side's M by `put(k, pack)`. Its entries are under 1, and the extras' rows are zeros.
template <class Group, class Work, class Put, class T = typename Work::Real>
FK_DEVICE void write_weight_row(Group group, const Work& work, Index problem, int side, Index row, Put put) {
  const JointColumns& columns = work.columns;
  const LinearState<T>& state = work.states[problem];
  const bool is_extra = row >= columns.extra(0) && row < columns.first(1), is_own = (row >= columns.first(1)) == side;
  const T factor = static_cast<T>(is_extra ? 0 : is_own ? state.self[side] : state.cross[side]);
  const int probes = is_extra ? 0 : state.probes;
  group.template each_pack<T>(columns.width[side], [&](Index k) {
    auto weights = group.load_padded(work.moment_row(problem, side, row) + k) * factor;
    for (int heavy = 1; heavy < probes; ++heavy) {
      const T* probe = work.probe(problem, heavy);
      weights = weights + group.load_padded(probe + columns.first(side) + k) * (factor * probe[row]);
    }
    put(k, weights);
  });
}

// A task is 32 columns, of the vectors that a light row's gradient needs beside M, and of each heavy row's gradient.
struct WritePulls {
  static constexpr Index kColumns = 32;

  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index task) {
    const JointColumns& columns = work.columns;
    const LinearSums<Work> sums(work, problem);
    const LinearState<T>& state = work.states[problem];
    group.each(lesser(kColumns, columns.total() - task * kColumns), [&](Index offset) {
      const Index column = task * kColumns + offset;
      const int side = column >= columns.first(1);
      if (!side && column >= columns.extra(0)) return;
      work.line(work.probe_total, 1, problem, 0)[column] = static_cast<T>(sums.column_total(column));
      if (!work.call.gradient[side]) return;
      // cross · (a sum of the other side's kernel) + self · (the same of this side's)
      const auto weighed = [&](auto of_side) {
        return state.cross[side] * of_side(1 - side) + (columns.has_own ? state.self[side] * of_side(side) : 0);
      };
      const auto heavy_offset = [&](int heavy) {
        return state.offset[side] - state.inverse_m1 * weighed([&](int at) { return sums.heavy_row_sum(at, heavy); });
      };
      const auto heavy_pull = [&](int heavy) { return heavy_offset(heavy) * sums.probe(heavy, column); };
      const auto heavy_part = [&](int left_out) {
        return sums.over_probes(1, [&](int heavy) { return heavy == left_out ? 0 : heavy_pull(heavy); });
      };
      const double light_pull = state.offset[side] * sums.probe(0, column) -
                                state.inverse_m1 * weighed([&](int at) { return sums.by_row_sums(at, column); });
      work.line(work.pulls, kProbes, problem, 0)[column] = static_cast<T>(light_pull + heavy_part(0));
      FK_UNROLL(1)
      for (int heavy = 1; heavy < sums.probes; ++heavy) {
        const double own_offset = heavy_offset(heavy);
        const double by_heavy = sums.over_probes(1, [&](int other) {
          if (sums.unbiased && other == heavy) return 0.0;
          return (weighed([&](int at) { return sums.heavy_entry(at, heavy, other); }) + own_offset) *
                 sums.probe(other, column);
        });
        const double by_light =
            weighed([&](int at) { return sums.dot(column, at, heavy); }) + own_offset * sums.probe(0, column);
        work.line(work.pulls, kProbes, problem, heavy)[column] =
            static_cast<T>(by_light + light_pull + by_heavy + heavy_part(sums.unbiased ? heavy : 0));
      }
    });
  }
};

// Writes the gradients of row i, which are zeros if it is not kept. `pulled(side, k)` gives a pack of z_i M.
template <class Group, class Work, class Pulled, class T = typename Work::Real>
FK_DEVICE void write_linear_gradient(Group group, const Work& work, Index problem, Index i, Pulled pulled) {
  const Placement& placed = work.placements[problem];
  const LinearState<T>& state = work.states[problem];
  const T* totals = work.line(work.probe_total, 1, problem, 0);
  const bool is_kept = i < placed.n, is_light = is_kept && !work.is_heavy(problem, i);
  struct RowSums {
    T diagonal, total;  // what a side's kernel leaves out, and its row's sum
  };
  const auto sums_of = [&](int side) {
    if (!is_light || !(work.columns.has_own || work.call.gradient[1 - side])) return RowSums{};
    Packed<Group, T> squares{}, products{};
    work.each_deviation(group, problem, side, i, [&](Index column, auto deviation) {
      const auto z = deviation * state.prescale[side];
      squares = squares + z * z, products = products + z * group.load_padded(totals + column);
    });
    const T diagonal = work.call.options.unbiased ? group.total(squares) : 0;
    return RowSums{diagonal, group.total(products) - diagonal};
  };
  const RowSums of_x = sums_of(0), of_y = sums_of(1);
  int probe = 0;
  while (is_kept && !is_light && state.heavy_rows[++probe] != i) continue;
  const T* pulls = work.line(work.pulls, kProbes, problem, probe);

  FK_UNROLL(1)
  for (int side = 0; side < 2; ++side) {
    if (!placed.layers[side].output) continue;
    const RowSums own = side ? of_y : of_x, other = side ? of_x : of_y;
    const T cross = static_cast<T>(state.cross[side]), self = static_cast<T>(state.self[side]);
    const T by_rows = static_cast<T>(state.inverse_m1) * (cross * other.total + self * own.total);
    const T offset = static_cast<T>(state.offset[side]) - by_rows, unscale = state.unscale[side];
    const T with_itself = work.call.options.unbiased ? cross * other.diagonal + self * own.diagonal + 2 * offset : 0;
    const Index first = work.columns.first(side), width = placed.layers[side].width;
    with_gradient_format<T>(placed.layers[side].format, [&](auto element) {
      auto* out = placed.gradient<decltype(element)>(side, i);
      if (!is_light) {
        return group.template each_pack<T>(width, [&](Index k) {
          group.store(out + k, is_kept ? group.load_padded(pulls + first + k) * unscale : Packed<Group, T>{},
                      width - k);
        });
      }
      work.each_deviation(group, problem, side, i, [&](Index column, auto deviation) {
        const Index k = column - first;
        const auto sum = pulled(side, k) + group.load_padded(totals + column) * offset +
                         group.load_padded(pulls + column) - deviation * state.prescale[side] * with_itself;
        group.store(out + k, sum * unscale, width - k);
      });
    });
  }
}

}  // namespace fk::FK_PATH
