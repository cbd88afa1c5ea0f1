// The 16-bit formats. Their arithmetic is done in float, and these functions take scalars and vectors alike.
#pragma once

#include "common/radial.h"

namespace fk::FK_PATH {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

template <class T>
constexpr Format kFormatOf = std::is_same_v<T, double> ? Format::float64 : Format::float32;

FK_INLINE bool is_half(Format format) { return format == Format::bfloat16 || format == Format::float16; }
FK_INLINE int bytes_of(Format format) { return is_half(format) ? 2 : format == Format::float32 ? 4 : 8; }

// A float16 gradient stays in float32 until the caller has applied the loss scale, or it would underflow.
FK_INLINE Format gradient_format(Format input) { return input == Format::float16 ? Format::float32 : input; }

// body(an element of this format), among those whose arithmetic is in T.
template <class T, class Body>
FK_DEVICE auto with_format([[maybe_unused]] Format format, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (format == Format::bfloat16) return body(BFloat16{});
    if (format == Format::float16) return body(Float16{});
  }
  return body(T{});
}

// The same for the gradient of an input of this format.
template <class T, class Body>
FK_DEVICE auto with_gradient_format([[maybe_unused]] Format input, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (input == Format::bfloat16) return body(BFloat16{});
  }
  return body(T{});
}

// Where `elements` further on lies in an array of this format. Null stays null.
template <class Void>
FK_INLINE Void* advanced(Void* array, Format format, Index elements) {
  return array ? const_cast<char*>(static_cast<const char*>(array)) + elements * bytes_of(format) : nullptr;
}

constexpr int kBFloat16Digits = 8, kFloat16Digits = 11;  // significant bits

// A split product keeps 16 bits of each number, so its distances lose digits sooner than Real<float>::kNear allows.
constexpr float kNearWhenSplit = 0x1p-7f;

// The nearest float that has so many significant bits, with ties to even.
template <class V>
FK_INLINE V rounded_to(int digits, V value) {
  using Bits = typename Lanes<V>::Bits;
  const int dropped = 24 - digits;
  const Bits bits = value == value ? bits_as<Bits>(value) : filled<Bits>(0x7fc00000);  // other NaNs could carry
  return bits_as<V>((bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) & -(1 << dropped));
}

// A centre of halves gets no more digits than they have. Its further ones would be in every row's low piece, and a
// split product would lose them alike in every pair.
template <class T, class V>
FK_INLINE V centre_in(Format format, V centre) {
  if constexpr (std::is_same_v<T, float>) {
    if (is_half(format)) return rounded_to(format == Format::bfloat16 ? kBFloat16Digits : kFloat16Digits, centre);
  }
  return centre;
}

// From the low 16 bits, by integer steps, so that flushing denormals does not touch it.
template <class V, class Bits>
FK_INLINE V from_float16(Bits bits) {
  constexpr int rebias = (127 - 15) << 23, infinite = 31 << 23;
  const Bits magnitude = (bits & 0x7fff) << 13;
  const V normal = bits_as<V>(magnitude >= infinite ? magnitude + 2 * rebias : magnitude + rebias);
  const V subnormal = bits_as<V>(magnitude + (rebias + (1 << 23))) - 0x1p-14f;
  const V size = magnitude < (1 << 23) ? subnormal : normal;
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace fk::FK_PATH
