// The variance of unbiased HSIC (Song et al. 2012) and its gradient. With m = n − 2,
//     h = m² p + m (Σp − Kb − La) − n a∘b + Σb·a + Σa·b − a·b,    g = h / (2 (n−1) m (n−3)),
//     var = 16 / n · mean((g − H)²).
// Let e = m/2 · ∂var/∂h, which sums to zero. Then ∂var/∂K_ij = m (e_i + e_j) L_ij − e_i b_j − e_j b_i + v_i + v_j,
// where v = −Le + ((Σb − n b)∘e + e·b) / m joins the offsets u.
#pragma once

#include "common/statistics.h"

namespace fk::FK_PATH {

// Needs the products Kb and La.
template <class T, class Group>
FK_DEVICE void variance_from_products(Group group, const Dependence& call, Index problem, int number, Index count,
                                      TermRows<T> rows, Term<T>& term) {
  const double n = count, m = n - 2, divisor = 2 * (n - 1) * m * (n - 3);
  const double units = term.silent ? 0 : term.unit[0] * term.unit[1];
  const double *a = rows.sum(kSumX), *b = rows.sum(kSumY);
  double *p = rows.sum(kSumCross), total = 0, squares = 0;
  // The parts of h that are the same in every row drop out of g − mean(g). p is overwritten by g.
  group.each(count, [&](Index i) {
    const double products = rows.fold(kProductX, i) + rows.fold(kProductY, i);
    const double h = m * m * p[i] - m * products - n * a[i] * b[i] + term.total[1] * a[i] + term.total[0] * b[i];
    total += p[i] = h * (1 / divisor);
  });
  const double mean = group.sum(total) / n, weight = cotangent<T>(call, problem, number, 1);
  const double scale = weight * units * units * 16 * m / (n * n * divisor);
  group.each(count, [&](Index i) {
    squares += (p[i] - mean) * (p[i] - mean);
    rows.vector(kInfluence)[i] = static_cast<T>(scale * (p[i] - mean));
  });
  const double variance = units * units * 16 * group.sum(squares) / (n * n);
  if (group.leads()) {
    term.variance = variance;
    term.value_by_label_unit += 2 * weight * variance;
  }
}

// Needs the products Ke and Le.
template <class T, class Group>
FK_DEVICE void offsets_from_products(Group group, Index n, TermRows<T> rows, const Term<T>& term) {
  const T* e = rows.vector(kInfluence);
  for (int side = 0; side < 2; ++side) {
    const int other = 1 - side;
    const double* b = rows.sum(kSumX + other);
    double part = 0;
    group.each(n, [&](Index i) { part += e[i] * b[i]; });
    const double dot = group.sum(part);
    group.each(n, [&](Index i) {
      const double v = ((term.total[other] - n * b[i]) * e[i] + dot) / (n - 2) - rows.fold(kProductX + other, i);
      rows.vector(kOffsetX + side)[i] += static_cast<T>(v);
    });
  }
}

template <class T, class V>
FK_INLINE V variance_gradient(T m, V other, T row_e, V column_e, T row_b, V column_b) {
  return m * (row_e + column_e) * other - row_e * column_b - row_b * column_e;
}

}  // namespace fk::FK_PATH
