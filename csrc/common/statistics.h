// Every statistic, and its gradient's coefficients, from the row sums a = K'1, b = L'1 and p = (K'∘L')1.
//
// Both estimators have the form
//     H(K, L) = (Σp + Σa·Σb / m₂ − 2 a·b / m₁) / m₀,
// so ∂H/∂K_ij = (L_ij + c_i + c_j) / m₀ with c = Σb / 2m₂ − b / m₁. A statistic f of H(K, L), H(K, K) and H(L, L)
// therefore has ∂f/∂K_ij = α L_ij + β K_ij + u_i + u_j. docs/derivations.md has the steps.
//
// A Group is whoever works on one term together: one CPU thread, or one CUDA block. `group.each(n, body)` gives
// the same rows to the same thread on every call, and `group.sum` returns the total to all.
#pragma once

#include "common/terms.h"

namespace fk::FK_PATH {

struct Estimator {
  double m0, m1, m2;

  FK_INLINE Estimator(double n, bool unbiased)
      : m0(unbiased ? n * (n - 3) : (n - 1) * (n - 1)),
        m1(unbiased ? n - 2 : n),
        m2(unbiased ? (n - 1) * (n - 2) : n * n) {}

  FK_INLINE double hsic(double entries, double totals, double dot) const {
    return (entries + totals / m2 - 2 * dot / m1) / m0;
  }
  FK_INLINE double centring(double total, double row) const { return total * (0.5 / m2) - row * (1 / m1); }
};

// f and its derivatives in H(K', L'), H(K', K') and H(L', L').
struct Reduction {
  double value, by_cross, by_self[2];
};

// Each side's true kernel is its `unit` times K'.
FK_INLINE Reduction reduce(const Options& options, const double* unit, int number, double n, double hsic,
                           const double* self) {
  const bool silent = self[0] == 0 || self[1] == 0;
  const double units = silent ? 0 : unit[0] * unit[1];
  if (options.statistic == Statistic::cka) {
    if (silent) return {};
    const double inverse = 1 / (sqrt(self[0]) * sqrt(self[1])), value = hsic * inverse;
    return {value, inverse, {-value / (2 * self[0]), -value / (2 * self[1])}};
  }
  if (options.statistic == Statistic::mokd) {  // the first term carries HSIC(Z, Y), and the last HSIC(Z, Z)
    const double by_cross = number == 0 ? -n * units : 0;
    const bool penalised = number == options.terms - 1 && self[0] > 0;
    const double by_self = penalised ? n * options.gamma * unit[0] * unit[0] : 0;
    return {by_cross * hsic + by_self * self[0], by_cross, {by_self, 0}};
  }
  if (options.statistic == Statistic::ssl_hsic) {
    const double root = sqrt(self[0]), penalty = n * options.gamma * unit[0];
    return {penalty * root - n * units * hsic, -n * units, {root > 0 ? penalty / (2 * root) : 0, 0}};
  }
  return {units * hsic, units, {0, 0}};
}

// The cotangent of a term's value (0) or variance (1).
template <class T>
FK_INLINE double cotangent(const Dependence& call, Index problem, int number, int which) {
  const T* weights = static_cast<const T*>(call.weights);
  if (!weights) return 1;
  if (call.options.statistic != Statistic::variance) return weights[problem];
  return weights[(problem * call.options.terms + number) * 3 + which];
}

template <class T, class Group>
FK_DEVICE void statistics_from_sums(Group group, const Dependence& call, Index problem, int number, Index n,
                                    const T* x_norms, const T* y_norms, TermRows<T> rows, Term<T>& term) {
  const Options& options = call.options;
  const Estimator estimator(n, options.unbiased);
  double *a = rows.sum(kSumX), *b = rows.sum(kSumY), *p = rows.sum(kSumCross);
  double total[2] = {}, squares[2] = {}, row_squares[2] = {}, cross = 0, dot = 0;
  group.each(n, [&](Index i) {
    const double k = options.unbiased ? 0 : diagonal_entry(call, term, 0, x_norms, i);
    const double l = options.unbiased ? 0 : diagonal_entry(call, term, 1, y_norms, i);
    squares[0] += rows.fold(kSquaresX, i) + k * k;
    squares[1] += rows.fold(kSquaresY, i) + l * l;
    // Here and below, a row's loads all come before its stores, which the compiler would have to assume change them.
    const double a_i = rows.fold(kSumX, i) + k, b_i = rows.fold(kSumY, i) + l;
    cross += p[i] = rows.fold(kSumCross, i) + k * l;
    total[0] += a[i] = a_i;
    total[1] += b[i] = b_i;
    row_squares[0] += a_i * a_i;
    row_squares[1] += b_i * b_i;
    dot += a_i * b_i;
  });
  double self[2];
  for (int side = 0; side < 2; ++side) {
    const double sum = total[side] = group.sum(total[side]), energy = group.sum(squares[side]);
    self[side] = estimator.hsic(energy, sum * sum, group.sum(row_squares[side]));
    // A centred kernel that is rounding noise, or whose squares underflow, counts as zero. Sums of labels' entries are
    // exact.
    const double epsilon = call.input[side] ? Real<T>::kEpsilon : Real<double>::kEpsilon;
    const double noise = 4 * epsilon * energy + (term.noise[side] * term.noise[side] + Real<T>::kLeast) * n * n;
    if (self[side] * estimator.m0 <= noise) self[side] = 0;
  }
  const double hsic = estimator.hsic(group.sum(cross), total[0] * total[1], group.sum(dot));

  const Reduction f = reduce(options, term.unit, number, n, hsic, self);
  const double weight = cotangent<T>(call, problem, number, 0);
  double value = f.value, alpha = weight * f.by_cross / estimator.m0;
  double beta[2] = {2 * weight * f.by_self[0] / estimator.m0, 2 * weight * f.by_self[1] / estimator.m0};
  if (options.statistic == Statistic::centred) {  // the centred kernel is K_ij + u_i + u_j at α = 0 and β = 1
    value = self[0] == 0 ? 0 : term.unit[0] / sqrt(estimator.m0);
    alpha = 0, beta[0] = 1;
  }
  if (options.statistic == Statistic::forms) {  // each side's centred kernel over its norm is β K_ij + u_i + u_j
    alpha = 0;
    for (int side = 0; side < 2; ++side) beta[side] = self[side] > 0 ? 1 / sqrt(self[side] * estimator.m0) : 0;
    const double y_size = call.input[1] || call.labels ? sqrt(self[1]) * term.unit[1] : 1;
    if (group.leads()) call.vectors.sizes[number] = sqrt(self[0]) * term.unit[0] * y_size;
  }
  if (options.statistic == Statistic::products) {  // which is not centred
    alpha = 0, beta[0] = term.unit[0];
    if (group.leads()) call.vectors.sizes[number] = term.unit[0] * diagonal_entry(call, term, 0, x_norms, 0);
  }
  if (group.leads()) {  // none of these is read above, so the rest of the group may still be there
    term.silent = self[0] == 0 || self[1] == 0;
    term.hsic = hsic;
    term.value = value;
    term.value_by_label_unit = options.statistic == Statistic::cka ? 0 : weight * f.by_cross * hsic;
    term.cross = static_cast<T>(alpha);
    for (int side = 0; side < 2; ++side) term.total[side] = total[side], term.self[side] = static_cast<T>(beta[side]);
  }
  group.each(n, [&](Index i) {
    const double a_i = a[i], b_i = b[i];
    const double x_centre = options.statistic == Statistic::products ? 0 : estimator.centring(total[0], a_i);
    const double y_centre = estimator.centring(total[1], b_i);
    rows.vector(kRowX)[i] = static_cast<T>(a_i);
    rows.vector(kRowY)[i] = static_cast<T>(b_i);
    rows.vector(kOffsetX)[i] = static_cast<T>(alpha * y_centre + beta[0] * x_centre);
    rows.vector(kOffsetY)[i] = static_cast<T>(alpha * x_centre + beta[1] * y_centre);
  });
}

// ∂f/∂K_ij for one side, whose own kernel is `own`. The variance adds `variance_gradient`.
template <class T, class V>
FK_INLINE V entry_gradient(T cross, T self, V own, V other, T row_offset, V column_offset) {
  return cross * other + self * own + (row_offset + column_offset);
}

FK_INLINE bool multiplies_vectors(const Dependence& call) {
  return call.options.statistic == Statistic::forms || call.options.statistic == Statistic::products;
}

// A kernel that doesn't shift has ∂f/∂X = 4 (diag(w) − W) X, in which w_i comes from K's own diagonal, and not from W1.
template <class T, class RowsOf>
FK_DEVICE T diagonal_weight(const Dependence& call, const Term<T>* terms, RowsOf rows_of, const T* own_norms,
                            const T* other_norms, int side, Index i) {
  T total = 0;
  for (int number = 0; number < call.options.terms && !call.options.unbiased; ++number) {
    const Term<T>& term = terms[number];
    const auto own = evaluate<Kernel::polynomial>(term.radial[side], own_norms[i]);
    const T other = static_cast<T>(diagonal_entry(call, term, 1 - side, other_norms, i));
    const T offset = rows_of(number).vector(kOffsetX + side)[i];
    total -= entry_gradient(term.cross, term.self[side], own.value, other, offset, offset) * own.slope;
  }
  return total;
}

template <class T>
FK_INLINE T centred_diagonal(const Dependence& call, const Term<T>& term, const T* norms, const T* offsets, Index i) {
  return call.options.unbiased ? T{0} : static_cast<T>(diagonal_entry(call, term, 0, norms, i) + 2.0 * offsets[i]);
}

// `slopes` is (slots, S, 2): parts of Σ W∘D, with W = ∂f/∂D. A kernel depends on D / s, so ∂f/∂ log s = −Σ W∘D.
template <class T, class Group>
FK_DEVICE void write_results(Group group, const Dependence& call, Index problem, const Term<T>* terms,
                             const double* slopes, Index slots) {
  const Options& options = call.options;
  T* result = static_cast<T*>(call.result);
  double value = 0;
  const bool finite = all_finite(terms, options.terms);
  for (int number = 0; number < options.terms; ++number) value += terms[number].value;
  const auto checked = [&](double number) { return static_cast<T>(finite ? number : NAN); };
  if (options.statistic != Statistic::variance && group.leads()) result[problem] = checked(value);
  group.each(options.terms, [&](Index number) {
    const Term<T>& term = terms[number];
    const Index at = problem * options.terms + number;
    if (options.statistic == Statistic::variance) {
      result[3 * at] = checked(term.value);
      result[3 * at + 1] = checked(term.variance);
      result[3 * at + 2] = checked(options.scales[number]);
    }
  });
  for (int number = 0; number < options.terms && call.bandwidth_gradient; ++number) {
    for (int side = 0; side < 2; ++side) {
      double slope = 0;
      if (!call.input[side]) {
        slope = terms[number].value_by_label_unit * terms[number].label_slope;
      } else if (kind_of(options.kernel).has_bandwidth) {
        group.each(slots, [&](Index slot) { slope -= slopes[(slot * options.terms + number) * 2 + side]; });
        slope = group.sum(slope);
      }
      const Index at = (problem * options.terms + number) * 2 + side;
      if (group.leads()) static_cast<T*>(call.bandwidth_gradient)[at] = checked(slope);
    }
  }
}

FK_INLINE bool follows_variance(const Dependence& call, int side) {
  const Options& options = call.options;
  return options.proportional && call.gradient[side] && options.median[side] && kind_of(options.kernel).has_bandwidth;
}

FK_INLINE bool wants_weights(const Dependence& call, int side) {
  return call.input[side] && (call.gradient[side] || call.bandwidth_gradient);
}

FK_INLINE bool wants_gradient(const Dependence& call) { return wants_weights(call, 0) || wants_weights(call, 1); }

}  // namespace fk::FK_PATH
