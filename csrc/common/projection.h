// The arithmetic of a head fit: Adadelta and Adam as torch.optim has them, and the losses on cosines to centroids.
#pragma once

#include "common/problem.h"
#include "common/radial.h"

namespace fk::FK_PATH {

constexpr double kAdadeltaRho = 0.9, kAdadeltaEpsilon = 1e-6;
constexpr double kAdamFirst = 0.9, kAdamSecond = 0.999, kAdamEpsilon = 1e-8;
constexpr double kLogitScale = 10, kCopaScale = 7.38905609893065;  // the second is e²
constexpr double kLeastNorm = 1e-12;                               // as in torch.nn.functional.normalize

// One step's rule. Each weight has two running means: of its gradient's square, and of what `history` says below.
template <class T>
struct Optimiser {
  bool adam;
  T rate, weight_decay, epsilon;

  // Adam's two bias corrections go into the rate and ε.
  static Optimiser at(const Projection& call, int step) {
    const T decay = static_cast<T>(call.weight_decay);
    if (call.fit_loss != FitLoss::copa) return {false, static_cast<T>(call.rate), decay, kAdadeltaEpsilon};
    const double first = 1 - std::pow(kAdamFirst, step + 1), second = std::sqrt(1 - std::pow(kAdamSecond, step + 1));
    return {true, static_cast<T>(call.rate * second / first), decay, static_cast<T>(kAdamEpsilon * second)};
  }

  // `history` is the running mean of Adam's gradient, or of the square of Adadelta's step.
  template <class V>
  FK_INLINE void update(V gradient, V& weight, V& gradient_square, V& history) const {
    gradient += weight_decay * weight;
    if (adam) {
      history = T{kAdamFirst} * history + T{1 - kAdamFirst} * gradient;
      gradient_square = T{kAdamSecond} * gradient_square + T{1 - kAdamSecond} * gradient * gradient;
      weight -= rate * history / (Lanes<V>::root(gradient_square) + epsilon);
      return;
    }
    constexpr T rho = kAdadeltaRho, rest = 1 - kAdadeltaRho;
    gradient_square = rho * gradient_square + rest * gradient * gradient;
    const V step = Lanes<V>::root((history + epsilon) / (gradient_square + epsilon)) * gradient;
    history = rho * history + rest * step * step;
    weight -= rate * step;
  }
};

template <class T>
FK_INLINE T inverse_norm(T squared_norm) {
  return 1 / greater(static_cast<T>(kLeastNorm), std::sqrt(squared_norm));
}

// One row's share of the mean cross-entropy. `cosine(c)` is replaced by the loss's derivative in it.
// Logits lie within ±10, so the softmax needs no shift.
template <class T, class Cosine>
FK_DEVICE double centroid_loss(Cosine cosine, Index classes, Index label, Index n) {
  constexpr T scale = kLogitScale;
  const T own = scale * cosine(label);
  T others = 0;
  for (Index c = 0; c < classes; ++c) {
    cosine(c) = c == label ? T{0} : std::exp(scale * cosine(c) - own);
    others += cosine(c);
  }
  cosine(label) = -others;
  for (Index c = 0; c < classes; ++c) cosine(c) *= scale / ((1 + others) * n);
  return log1p(static_cast<double>(others)) / n;
}

// CoPA's n×n logits repeat a class's column for each of its n_c rows, so n×classes of them suffice. With
// e_ic = exp(s·cos_ic), C_c = Σ_i e_ic and R_i = Σ_c n_c·e_ic, a row adds (log R_i + log C_y − 2·log e_iy) / 2n.
template <class T>
FK_DEVICE T copa_exponential(T cosine) {
  return std::exp(T{kCopaScale} * cosine);
}

// That share, from `e(c)`, which is replaced by the whole loss's derivative in that cosine.
template <class T, class Exponential>
FK_DEVICE double copa_loss(Exponential e, const T* class_sizes, const T* class_totals, Index classes, Index label,
                           Index n) {
  const T own = e(label), factor = T{kCopaScale} / n;
  T row_total = 0;
  for (Index c = 0; c < classes; ++c) row_total += class_sizes[c] * e(c);
  for (Index c = 0; c < classes; ++c) e(c) *= factor / 2 * class_sizes[c] * (1 / row_total + 1 / class_totals[c]);
  e(label) -= factor;
  return std::log(static_cast<double>(row_total) / own * class_totals[label] / own) / (2 * n);
}

}  // namespace fk::FK_PATH
