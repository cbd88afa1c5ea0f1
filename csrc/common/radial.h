// Kernel functions of a squared distance D, for scalars and for vectors.
//
// Every statistic is unchanged by adding a constant to a kernel, and scales with it. So the tiles hold
//     K' = gain · (k − shift),    shift = k(a typical D),    gain ≈ 1 / (1 − k(about the mean D)),
// which is at most of order one at any bandwidth, and is evaluated without the cancellation of k − shift.
// For the linear and polynomial kernels the tile holds the Gram matrix in place of D, and for labels [same class].
#pragma once

#include <type_traits>

#include "common/indexing.h"

namespace fk::FK_PATH {

template <class T>
struct Real;

template <>
struct Real<float> {
  using Bits = std::int32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static constexpr float kEpsilon = 0x1p-23f, kHuge = 0x1p100f, kLeast = 0x1p-126f;
  // Below this share of the two squared norms, a distance from the Gram product has lost too many digits.
  static constexpr float kNear = 0x1p-10f;
};

template <>
struct Real<double> {
  using Bits = std::int64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static constexpr double kEpsilon = 0x1p-52, kHuge = 0x1p1000, kLeast = 0x1p-1022, kNear = 0x1p-16;
};

// What the lanes of V need beyond operators. cpu/vector.h adds the vectors.
template <class V, class = void>
struct Lanes {
  using Bits = typename Real<V>::Bits;
  static FK_INLINE V root(V value) { return std::sqrt(value); }
};

template <class V, class T>
FK_INLINE V filled(T value) {
  return value - V{};
}

template <class V, class T>
FK_INLINE V capped(V value, T most) {
#ifdef __CUDA_ARCH__
  return std::fmin(value, most);  // one instruction, where a comparison takes two
#else
  return lesser(value, filled<V>(most));
#endif
}

template <class T>
struct alignas(16) Radial {
  T rate, shift, gain;
  T slope;           // the constant factor of ∂K'/∂D. For a Gram matrix, that is −½ of the derivative in its entry
  T complement = 0;  // for IMQ: 1 − shift²
  T cutoff = 0, rounder = 0;  // for RBF: the D from which k is zero, and the number that `evaluate` rounds with
};

template <class V>
struct KernelValue {
  V value, slope;  // K' and ∂K'/∂D
};

constexpr double kLn2 = 0.6931471805599453;

// (2^r − 1) / r for |r| ≤ ½: for float the minimax polynomial, which is within 2.2e-8, and for double Taylor's.
template <class T, int kDegree = 1, class V>
FK_INLINE V exp2_series(V r, [[maybe_unused]] double coefficient = kLn2) {
  if constexpr (std::is_same_v<T, float>) {
    const V tail = (r * 0.000154035122f + 0.00133907353f) * r + 0.00961823761f;
    return ((tail * r + 0.0555035733f) * r + 0.240226492f) * r + 0.693147182f;
  } else if constexpr (kDegree == 13) {
    return filled<V>(coefficient);
  } else {
    return exp2_series<T, kDegree + 1>(r, coefficient * kLn2 / (kDegree + 1)) * r + coefficient;
  }
}

template <Kernel kKernel, class T, class V>
FK_INLINE KernelValue<V> evaluate(const Radial<T>& radial, V entry) {
  if constexpr (kKernel == Kernel::rbf) {
    // gain · k = gain · 2^(rate · D) = power · (1 + excess). Adding `rounder` rounds the exponent to a whole number,
    // and leaves the biased exponent of `power` in the low bits.
    const V distance = capped(entry, radial.cutoff);
    const V rounded = distance * radial.rate + radial.rounder, r = distance * radial.rate - (rounded - radial.rounder);
    const V power = bits_as<V>(bits_as<typename Lanes<V>::Bits>(rounded) << Real<T>::kMantissa);
    const V excess = exp2_series<T>(r) * r;
    return {power * excess + (power - radial.shift * radial.gain),
            (power * excess + power) * (radial.rate * static_cast<T>(kLn2))};
  } else if constexpr (kKernel == Kernel::imq) {
    // With ρ = √(1 + u): 1/ρ − c = (1 − c² − c²u) / (ρ + cρ²).
    const V u = capped(entry * radial.rate, Real<T>::kHuge), square = u + T{1};
    const V root = Lanes<V>::root(square);
    const V value = (radial.complement - radial.shift * radial.shift * u) / (root + radial.shift * square);
    return {value * radial.gain, radial.slope / (root * square)};
  } else if constexpr (kKernel == Kernel::energy) {  // its slope at zero is infinite, and callers leave it out
    const V root = Lanes<V>::root(entry);
    return {(radial.shift - root) * radial.gain, radial.slope / root};
  } else if constexpr (kKernel == Kernel::polynomial) {
    // With t = 1 + rate · entry, and c the same of `shift`: t³ − c³ = (t − c)(t² + tc + c²).
    const V t = entry * radial.rate + T{1};
    const T c = radial.shift * radial.rate + 1;
    return {(entry - radial.shift) * radial.gain * ((t + c) * t + c * c), t * t * radial.slope};
  } else {
    static_assert(kKernel == Kernel::linear, "a new kernel needs its value and slope here");
    return {(entry - radial.shift) * radial.gain, filled<V>(radial.slope)};
  }
}

// 1 − k at D / s = u, and its derivative in u.
FK_INLINE KernelValue<double> drop_from_one(Kernel kernel, double u) {
  switch (kernel) {
    case Kernel::rbf: return {-expm1(-u / 2), exp(-u / 2) / 2};
    case Kernel::imq: return {-expm1(-log1p(u) / 2), 0.5 / ((1 + u) * sqrt(1 + u))};
    case Kernel::linear:
    case Kernel::polynomial:
    case Kernel::energy: break;
  }
  return {NAN, NAN};  // it has no bandwidth
}

template <class T>
FK_INLINE Radial<T> radial_for(Kernel kernel, double squared_bandwidth, double typical_distance, double mean_distance) {
  const double inverse = lesser(1 / squared_bandwidth, static_cast<double>(Real<T>::kHuge));
  const double drop = drop_from_one(kernel, mean_distance * inverse).value;
  const T shift = static_cast<T>(1 - drop_from_one(kernel, typical_distance * inverse).value);
  // The gain is a power of two, so that RBF gets it for nothing, in its exponent.
  const int log_gain = drop * Real<T>::kHuge > 1 ? -ilogb(drop) : 0;
  const double gain = ldexp(1.0, log_gain), rate = kernel == Kernel::rbf ? -inverse / (2 * kLn2) : inverse;  // of D
  const int exponent_bias = Real<T>::kBias + log_gain;
  Radial<T> radial{static_cast<T>(rate), shift, static_cast<T>(gain), static_cast<T>(-inverse * gain / 2)};
  radial.complement = static_cast<T>((1.0 - shift) * (1.0 + shift));
  radial.cutoff = static_cast<T>(exponent_bias / fabs(rate));
  radial.rounder = static_cast<T>((Index{3} << (Real<T>::kMantissa - 1)) + exponent_bias);
  return radial;
}

// Calls `body` with the kernel as a compile-time constant.
template <class Body>
FK_DEVICE void with_kernel(Kernel kernel, Body body) {
  switch (kernel) {
    case Kernel::rbf: return body(std::integral_constant<Kernel, Kernel::rbf>{});
    case Kernel::imq: return body(std::integral_constant<Kernel, Kernel::imq>{});
    case Kernel::linear: return body(std::integral_constant<Kernel, Kernel::linear>{});
    case Kernel::energy: return body(std::integral_constant<Kernel, Kernel::energy>{});
    case Kernel::polynomial: return body(std::integral_constant<Kernel, Kernel::polynomial>{});
  }
}

}  // namespace fk::FK_PATH
