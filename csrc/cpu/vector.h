// Compiler vector types at the width of the instruction set that this file is built for.
#pragma once

#include <utility>

#include "common/radial.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace fk::FK_PATH {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class V>
struct Lanes<V, std::enable_if_t<!std::is_arithmetic_v<V>>> {
  using Bits = decltype(V{} < V{});

  static FK_INLINE V root(V value) {
    constexpr bool single = sizeof(value[0]) == 4;
#if defined(__AVX512F__)
    if constexpr (single) return _mm512_maskz_sqrt_ps(0xffff, value);
    if constexpr (!single) return _mm512_maskz_sqrt_pd(0xff, value);
#elif defined(__AVX2__)
    if constexpr (single) return _mm256_sqrt_ps(value);
    if constexpr (!single) return _mm256_sqrt_pd(value);
#else
    for (int lane = 0; lane < kVectorBytes / (single ? 4 : 8); ++lane) value[lane] = std::sqrt(value[lane]);
    return value;
#endif
  }
};

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
FK_INLINE Vector<T> load(const T* from) {
  Vector<T> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
FK_INLINE void store(T* to, Vector<T> value) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;  // typed, so the compiler knows that it changes no index or pointer
}

// The same bits in every lane.
template <class T>
FK_INLINE Vector<T> broadcast(const T* from) {
  return filled<Vector<T>>(*from);
}

// The end of a caller's row: only `count` elements exist, and the other lanes are zero. S is T, or a half.
template <class S>
FK_INLINE auto load(const S* from, Index count) {
  constexpr int lanes = sizeof(load(from)) / sizeof(load(from)[0]);
  if (__builtin_expect(count >= lanes, 1)) return load(from);
  S padded[lanes] = {};
  for (Index lane = 0; lane < count; ++lane) padded[lane] = from[lane];
  return load(static_cast<const S*>(padded));
}

template <class S, class V>
FK_INLINE void store(S* to, V value, Index count) {
  constexpr int lanes = sizeof(V) / sizeof(value[0]);
  if (__builtin_expect(count >= lanes, 1)) return store(to, value);
  S padded[lanes];
  store(padded, value);
  for (Index lane = 0; lane < count; ++lane) to[lane] = padded[lane];
}

// Lane l of the result is lane Pick::lane(l) of a and b laid end to end.
template <class Pick, class V, std::size_t... kLane>
FK_INLINE V shuffle(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, typename Lanes<V>::Bits{Pick::lane(kLane)...});
#endif
}

// Exchanges one bit of the lane number with the choice between two vectors.
template <int kCount, int kBit, bool kUpper>
struct Exchange {
  static constexpr int lane(int l) { return (l & kBit ? kCount : 0) + (kUpper ? l | kBit : l & ~kBit); }
};

template <int kBit, class V>
FK_INLINE void exchange(V& a, V& b) {
  constexpr int count = sizeof(V) / sizeof(a[0]);
  const V lower = shuffle<Exchange<count, kBit, false>>(a, b, std::make_index_sequence<count>{});
  b = shuffle<Exchange<count, kBit, true>>(a, b, std::make_index_sequence<count>{});
  a = lower;
}

template <class T, int kBit = kLanes<T> / 2>
FK_INLINE void transpose(Vector<T> (&rows)[kLanes<T>]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<T>; ++row) {
    if (!(row & kBit)) exchange<kBit>(rows[row], rows[row | kBit]);
  }
  if constexpr (kBit > 1) transpose<T, kBit / 2>(rows);
}

// Transposes the block of lanes whose rows are `read(r)`, into `write(c, vector)`.
template <class T, class Read, class Write>
FK_INLINE void transpose_block(Read read, Write write) {
  Vector<T> block[kLanes<T>];
#pragma GCC unroll 16
  for (int r = 0; r < kLanes<T>; ++r) block[r] = read(r);
  transpose<T>(block);
#pragma GCC unroll 16
  for (int c = 0; c < kLanes<T>; ++c) write(c, block[c]);
}

// Lane r of the result is the sum of rows[r]: three operations a row, where a sum by itself takes eight.
template <class T, int kBit = kLanes<T> / 2>
FK_INLINE Vector<T> sum_each(Vector<T> (&rows)[kLanes<T>]) {
#pragma GCC unroll 16
  for (int row = 0; row < kBit; ++row) {
    exchange<kBit>(rows[row], rows[row + kBit]);
    rows[row] += rows[row + kBit];
  }
  if constexpr (kBit > 1) return sum_each<T, kBit / 2>(rows);
  return rows[0];
}

template <class T, int kBit = kLanes<T> / 2>
FK_INLINE T sum_lanes(Vector<T> value) {
  Vector<T> other = value;
  exchange<kBit>(value, other);
  if constexpr (kBit > 1) return sum_lanes<T, kBit / 2>(value + other);
  return (value + other)[0];
}

// One bit for each lane in which a < b.
template <class T>
FK_INLINE unsigned lanes_below(Vector<T> a, Vector<T> b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  if constexpr (std::is_same_v<T, double>) return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
  if constexpr (std::is_same_v<T, std::int32_t>) return _mm512_cmplt_epi32_mask(__m512i(a), __m512i(b));
  if constexpr (std::is_same_v<T, std::int64_t>) return _mm512_cmplt_epi64_mask(__m512i(a), __m512i(b));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps(bits_as<__m256>(a < b));
  if constexpr (sizeof(T) == 8) return _mm256_movemask_pd(bits_as<__m256d>(a < b));
#else
  const auto below = a < b;
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= below[lane] & (1 << lane);
  return bits;
#endif
}

// Adds one to each lane of `counts` in which the key is above the limit.
template <class Key>
FK_INLINE void count_above(Vector<Key>& counts, Vector<Key> keys, Key limit) {
#if defined(__AVX512F__)
  counts = keys > limit ? counts + 1 : counts;
#else
  counts -= keys > limit;  // true is −1
#endif
}

// For each set of eight lanes, the numbers of its members in turn, a byte each.
struct LaneLists {
  std::uint64_t of[256] = {};

  constexpr LaneLists() {
    for (int set = 0; set < 256; ++set) {
      for (int lane = 7; lane >= 0; --lane) of[set] = set >> lane & 1 ? of[set] << 8 | lane : of[set];
    }
  }
};

// Appends the lanes whose bits are set, and returns the new end. It may write a whole vector's length.
template <class Key>
FK_INLINE Key* append_lanes(Key* to, Vector<Key> keys, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Key) == 4) store(to, Vector<Key>(_mm512_maskz_compress_epi32(bits, __m512i(keys))));
  if constexpr (sizeof(Key) == 8) store(to, Vector<Key>(_mm512_maskz_compress_epi64(bits, __m512i(keys))));
  return to + __builtin_popcount(bits);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(Key) == 4) {
    static constexpr LaneLists kLists;
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLists.of[bits]));
    store(to, Vector<Key>(_mm256_permutevar8x32_epi32(__m256i(keys), order)));
    return to + __builtin_popcount(bits);
  }
#endif
  for (int lane = 0; lane < kLanes<Key> && bits; ++lane) {
    *to = keys[lane];
    to += bits >> lane & 1;
  }
  return to;
#endif
}

// Narrow bandwidths make denormals, which x86 handles a hundred times more slowly. Arm takes them at full speed.
class FlushDenormals {
#ifdef __SSE2__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace fk::FK_PATH
