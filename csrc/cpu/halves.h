// Vectors of floats to and from 16-bit memory, and the processor's bfloat16 dot product.
#pragma once

#include "common/formats.h"
#include "cpu/vector.h"

namespace fk::FK_PATH {

using Floats = Vector<float>;
using Words = Vector<std::int32_t>;
using UnsignedWords = Vector<std::uint32_t>;
using Halves = VectorOf<std::uint16_t, kVectorBytes / 2>::Type;

FK_INLINE Halves load_halves(const void* from) {
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return halves;
}

FK_INLINE UnsignedWords extended(Halves halves) {
#if defined(__AVX512F__)  // GCC would convert these in two pieces
  return UnsignedWords(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(__AVX2__)
  return UnsignedWords(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, UnsignedWords);
#endif
}

// Any half, as bits alone. They travel in the low end of a float's lane, to be rearranged but not computed with.
struct HalfBits {
  std::uint16_t bits;
};

FK_INLINE Floats load(const HalfBits* from) { return Floats(extended(load_halves(from))); }

FK_INLINE void store(HalfBits* to, Floats value) {
  const Halves halves = __builtin_convertvector(UnsignedWords(value), Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

FK_INLINE Floats load(const BFloat16* from) { return Floats(extended(load_halves(from)) << 16); }

FK_INLINE void store(BFloat16* to, Floats value) {
  store(reinterpret_cast<HalfBits*>(to), Floats(UnsignedWords(rounded_to(kBFloat16Digits, value)) >> 16));
}

FK_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(load_halves(from)));
#elif defined(__F16C__) && defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(load_halves(from)));
#else
  return from_float16<Floats>(Words(extended(load_halves(from))));
#endif
}

// A pair is two bfloat16 numbers in the place of one float. Tests define FK_SOFTWARE_PAIRS, to run the code for pairs
// on any processor.
#if defined(__AVX512BF16__) || defined(FK_SOFTWARE_PAIRS)
template <class T>
constexpr bool kHasPairs = std::is_same_v<T, float>;
#else
template <class T>
constexpr bool kHasPairs = false;
#endif

// The neighbours from `from` on, of which `count` exist.
FK_INLINE Floats load_pairs(const BFloat16* from, Index count) {
  Floats pairs{};
  if (count >= 2 * kLanes<float>) {
    __builtin_memcpy(&pairs, from, sizeof pairs);
  } else {
    __builtin_memcpy(&pairs, from, count * sizeof(BFloat16));
  }
  return pairs;
}

// Of floats that bfloat16 holds exactly.
FK_INLINE Floats make_pairs(Floats first, Floats second) {
  return Floats(UnsignedWords(first) >> 16 | UnsignedWords(second));
}

// sum + a·b. For pairs that is two exact products in each lane.
template <bool kPaired, class V>
FK_INLINE V multiply_add(V sum, V a, V b) {
  if constexpr (!kPaired) {
    return sum + a * b;
  } else {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
#else
    sum += V(UnsignedWords(a) & 0xffff0000) * V(UnsignedWords(b) & 0xffff0000);
    return sum + V(UnsignedWords(a) << 16) * V(UnsignedWords(b) << 16);
#endif
  }
}

}  // namespace fk::FK_PATH
