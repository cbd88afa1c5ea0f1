// Estimates from a few rows or pairs, which outliers can't move. They steer speed and rounding, never the formula.
// The samples depend on n alone, so every run takes the same ones.
#pragma once

#include "common/radial.h"

namespace fk::FK_PATH {

struct Pair {
  Index i, j;  // i < j
};

constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15u;

// SplitMix64's hash (Steele, Lea and Flood 2014).
FK_INLINE std::uint64_t scrambled(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
  return bits ^ bits >> 31;
}

// Uniform over all pairs.
FK_INLINE Pair sample_pair(Index number, Index n) {
  const std::uint64_t hash = scrambled((number + 1) * kGoldenRatio);
  const Index first = (hash >> 32) * n >> 32, other = (hash & 0xffffffff) * (n - 1) >> 32;
  return other < first ? Pair{other, first} : Pair{first, other + 1};
}

// Steps of the golden ratio spread evenly, and fall in with no period that the rows may have.
FK_INLINE Index sample_row(int number, Index n) {
  return static_cast<Index>(static_cast<std::uint32_t>((number + 1) * 0x9e3779b9u) * static_cast<std::uint64_t>(n) >>
                            32);
}

// The median of three medians of three, and so on, of `value(0)` to `value(kCount − 1)`.
template <int kCount, class Value>
FK_INLINE auto rough_median(Value value, int first = 0) {
  if constexpr (kCount == 1) {
    return value(first);
  } else {
    constexpr int third = kCount / 3;
    const auto a = rough_median<third>(value, first), b = rough_median<third>(value, first + third);
    return greater(lesser(a, b), lesser(greater(a, b), rough_median<third>(value, first + 2 * third)));
  }
}

constexpr int kTypicalPairs = 9;

// A column's centre, from `value(row)`. It is one of the column's own values, so equal rows centre to exactly zero,
// and it lies in the largest cluster, whose pairs then lose no digits in the Gram product.
template <class Value>
FK_INLINE auto robust_centre(Index n, Value value) {
  const auto sampled = [&](int number) { return value(sample_row(number, n)); };
  return n < 256 ? rough_median<9>(sampled) : rough_median<27>(sampled);
}

// The linear kernel's entries move with the centre, so it refines `robust_centre` by the mean deviation from it.
// The sum leaves out the most negative deviation and the most positive one.
template <class V>
struct TrimmedSum {
  V sum, least, most;  // all start at zero

  FK_INLINE void add(V deviation) {
    sum += lesser(greater(deviation, least), most);
    least = lesser(least, deviation);
    most = greater(most, deviation);
  }
};

// The median of all lies between these ranks of `count` sampled values, but for one time in 16,000: they are four
// standard deviations out. A rank outside the sample means no bound on that side.
struct BracketRanks {
  Index low, high;

  FK_INLINE explicit BracketRanks(Index count) {
    const Index margin = static_cast<Index>(2 * sqrt(static_cast<double>(count))) + 1;
    low = count / 2 - margin, high = count / 2 + margin;
  }
};

}  // namespace fk::FK_PATH
