// The arithmetic of a head fit: Adadelta as torch.optim has it, and the nearest-centroid loss.
#pragma once

#include "common/radial.h"

namespace fk::FK_PATH {

constexpr double kAdadeltaRho = 0.9, kAdadeltaEpsilon = 1e-6;
constexpr double kLogitScale = 10;
constexpr double kLeastNorm = 1e-12;  // as in torch.nn.functional.normalize

template <class T, class V>
FK_INLINE void adadelta(V gradient, T rate, T weight_decay, V& weight, V& gradient_square, V& step_square) {
  constexpr T rho = kAdadeltaRho, rest = 1 - kAdadeltaRho, epsilon = kAdadeltaEpsilon;
  gradient += weight_decay * weight;
  gradient_square = rho * gradient_square + rest * gradient * gradient;
  const V step = Lanes<V>::root((step_square + epsilon) / (gradient_square + epsilon)) * gradient;
  step_square = rho * step_square + rest * step * step;
  weight -= rate * step;
}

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

}  // namespace fk::FK_PATH
