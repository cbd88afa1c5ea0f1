// One side of one problem, in whatever format it came. Products see (x − centre) · prescale, formed as they load it.
#pragma once

#include "common/samples.h"
#include "cuda/product.cuh"

namespace fk::FK_PATH {

// Of a value that float16 holds exactly, or that is too small to matter.
FK_DEVICE std::uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const float size = std::abs(value);
  const int bits = size < 0x1p-14f ? static_cast<int>(std::nearbyint(size * 0x1p24f))
                                   : (bits_as<std::int32_t>(size) >> 13) - ((127 - 15) << 10);
  return static_cast<std::uint16_t>(bits | (value < 0) << 15);
#endif
}

FK_DEVICE float from_half(Format format, std::uint32_t bits) {
  if (format == Format::bfloat16) return bits_as<float>(bits << 16);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(bits)));
  return value;
#else
  return from_float16<float>(static_cast<std::int32_t>(bits));
#endif
}

// Rounds to the array's format.
template <class T>
FK_DEVICE void store_element(void* array, Format format, Index at, T value) {
  if constexpr (std::is_same_v<T, float>) {
    if (is_half(format)) {
      static_cast<std::uint16_t*>(array)[at] = format == Format::float16
                                                   ? to_float16(value)
                                                   : bits_as<std::uint32_t>(rounded_to(kBFloat16Digits, value)) >> 16;
      return;
    }
  }
  static_cast<T*>(array)[at] = value;
}

template <class T>
struct Input {
  using Bits = std::make_unsigned_t<typename Real<T>::Bits>;
  const void* data;
  const T* centre;  // null for none
  Index n, width;
  T prescale;
  Format format;

  FK_DEVICE bool narrow() const { return std::is_same_v<T, float> && is_half(format); }

  FK_DEVICE Bits bits(Index at) const {
    return narrow() ? static_cast<const std::uint16_t*>(data)[at] : static_cast<const Bits*>(data)[at];
  }
  FK_DEVICE T decode(Bits raw) const {
    return narrow() ? from_half(format, static_cast<std::uint32_t>(raw)) : bits_as<T>(raw);
  }

  FK_DEVICE T at(Index i, Index k) const { return decode(bits(i * width + k)); }
  FK_DEVICE T centre_of(Index k) const { return centre ? centre[k] : T{0}; }
  FK_DEVICE T centred(Index i, Index k) const { return (at(i, k) - centre_of(k)) * prescale; }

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

// A Source of the centred input: 64 of its rows if kByRow, and otherwise 64 of its columns.
template <class T, bool kByRow>
struct InputLines {
  struct Raw {
    typename Input<T>::Bits bits;
    T centre;
  };
  static constexpr bool kAlongDepth = kByRow;
  const Input<T>& input;
  Index first;
  int last;

  FK_DEVICE InputLines(const Input<T>& input, Index first)
      : input(input), first(first), last(last_line(first, kByRow ? input.n : input.width)) {}

  FK_DEVICE Raw fetch(int line, Index k) const {
    const Index own = first + lesser(line, last), column = kByRow ? k : own;
    return {input.bits((kByRow ? own : k) * input.width + column), input.centre_of(column)};
  }
  FK_DEVICE T decode(Raw raw) const { return (input.decode(raw.bits) - raw.centre) * input.prescale; }
};

}  // namespace fk::FK_PATH
