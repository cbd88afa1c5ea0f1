// One side of one problem. Its format is a type, so that a loop's loads have no branch between them.
#pragma once

#include "common/samples.h"
#include "cuda/product.cuh"

namespace fk::FK_PATH {

template <class T>
FK_DEVICE T widened(T value) {
  return value;
}

FK_DEVICE float widened(BFloat16 half) { return bits_as<float>(std::uint32_t{half.bits} << 16); }

FK_DEVICE float widened(Float16 half) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
#else
  return from_float16<float>(std::int32_t{half.bits});
#endif
}

FK_DEVICE BFloat16 nearest_bfloat16(float value) {
  return {static_cast<std::uint16_t>(bits_as<std::uint32_t>(rounded_to(kBFloat16Digits, value)) >> 16)};
}

template <class T, class Element>
struct Input {
  const Element* data;
  const T* centre;
  Index n, width;
  T prescale;

  FK_DEVICE T at(Index i, Index k) const { return widened(data[i * width + k]); }
  FK_DEVICE T centred(Index i, Index k) const { return (at(i, k) - centre[k]) * prescale; }

  // These two are for a whole warp. The distance comes from the rows' difference, so it loses no digits.
  FK_DEVICE T distance(Pair pair) const {
    T sum = 0;
    for (Index k = lane(); k < width; k += kWarp) {
      const T difference = (at(pair.i, k) - at(pair.j, k)) * prescale;
      sum += difference * difference;
    }
    return sum_lanes(sum);
  }
  FK_DEVICE T dot(Pair pair) const {
    T sum = 0;
    for (Index k = lane(); k < width; k += kWarp) sum += centred(pair.i, k) * centred(pair.j, k);
    return sum_lanes(sum);
  }
};

// A Source of (x − centre) · prescale: 64 of its rows if kByRow, and otherwise 64 of its columns.
template <bool kByRow, class T, class Element>
struct CentredLines {
  struct Raw {
    Element element;
    T centre;
  };
  static constexpr bool kAlongDepth = kByRow;
  Lines<Element, kByRow> lines;
  const T* centre;
  T prescale;

  FK_DEVICE CentredLines(const Input<T, Element>& x, Index first)
      : lines(x.data, x.width, first, kByRow ? x.n : x.width),
        centre(x.centre + (kByRow ? 0 : first)),
        prescale(x.prescale) {}

  FK_DEVICE Raw fetch(int line, Index k) const {
    return {lines.fetch(line, k), centre[kByRow ? k : lesser(line, lines.last)]};
  }
  FK_DEVICE T decode(Raw raw) const { return (widened(raw.element) - raw.centre) * prescale; }
};

template <bool kByRow, class T, class Element>
FK_DEVICE CentredLines<kByRow, T, Element> centred_lines(const Input<T, Element>& x, Index first) {
  return {x, first};
}

// A Source of 64 rows of x · prescale, which is exact, for their differences.
template <class T, class Element>
struct ScaledRows : Lines<Element, true> {
  T prescale;

  FK_DEVICE ScaledRows(const Input<T, Element>& x, Index first)
      : Lines<Element, true>(x.data, x.width, first, x.n), prescale(x.prescale) {}

  // Deviations are of order one, so only a constant column can reach the limit.
  FK_DEVICE T decode(Element raw) const {
    return std::fmin(std::fmax(widened(raw) * prescale, -Real<T>::kHuge), Real<T>::kHuge);
  }
};

}  // namespace fk::FK_PATH
