// Stage 2: the exact lower median of the positive distances, by radix selection.
//
// Positive floats order as their bits do. A histogram over a window of bit patterns finds the median's bin, which
// becomes the next window until its members fit a buffer for nth_element. The first window is set by the mean
// distance, so that one histogram is nearly always enough.
#pragma once

#include "cpu/distances.h"

namespace fk::FK_PATH {

template <class T>
class Median {
  using Key = typename Real<T>::Bits;
  using Keys = Vector<Key>;
  static constexpr int kBins = 2048, lanes = kLanes<T>;
  static constexpr int kZero = 0, kBelow = 1, kWindow = 2, kAbove = kBins - 1;
  static constexpr Index kMostCandidates = 1 << 21;

 public:
  Median(Arena& arena, Index n, int threads, Index tile_budget)
      : parts_(lesser<Index>(threads, Triangle{n}.count())),
        capacity_(lesser(triangle(n), lesser(kMostCandidates, 16 + tile_budget / 16))),
        counts_(arena.take<Index>(parts_ * kBins)),
        candidates_(arena.take<T>(capacity_)),
        pairs_(arena.take<Index>(parts_)) {}

  // 0 where no distance is positive.
  T find(Team team, const Side<T>& side, T* scratch) const {
    const T mean = static_cast<T>(2 * side.spread.mean_norm);
    Key low = greater<Key>(1, bits_as<Key>(mean / 8)), high = bits_as<Key>(mean * 4);
    for (;;) {
      int shift = 0;
      while ((high - low) >> shift >= kAbove - kWindow) ++shift;
      count(team, side, scratch, low, shift);
      const Index positive = triangle(side.tiles.n - 1) - members(kZero, parts_);
      Index rank = (positive - 1) / 2;
      int bin = kBelow;
      for (; positive && rank >= members(bin, parts_); ++bin) rank -= members(bin, parts_);
      const Index inside = members(bin, parts_);
      const Key from = bin == kBelow ? 1 : low + (static_cast<Key>(bin - kWindow) << shift);
      high = bin == kBelow ? low : bin == kAbove ? bits_as<Key>(T{INFINITY}) : from + (Key{1} << shift);
      low = from;
      team.wait();  // all have read the counts
      if (!positive) return 0;
      if (high - low == 1) return bits_as<T>(low);
      if (inside > capacity_) continue;
      team.each(parts_, [&](Index part) {
        T* to = candidates_ + members(bin, part);
        each_between(side, part, scratch, low, high, [&](Index, Index, T distance) { *to++ = distance; });
      });
      team.once([&] { std::nth_element(candidates_, candidates_ + rank, candidates_ + inside); });
      return candidates_[rank];
    }
  }

  // The least i·n + j among the pairs at the median distance.
  Index first_pair(Team team, const Side<T>& side, T* scratch) const {
    const Key key = bits_as<Key>(static_cast<T>(side.spread.median));
    team.each(parts_, [&](Index part) {
      pairs_[part] = INT64_MAX;
      each_between(side, part, scratch, key, key + 1,
                   [&](Index i, Index j, T) { pairs_[part] = lesser(pairs_[part], i * side.tiles.n + j); });
    });
    return *std::min_element(pairs_, pairs_ + parts_);
  }

 private:
  Index parts_, capacity_;
  Index* counts_;
  T* candidates_;
  Index* pairs_;

  Index members(int bin, Index parts) const {
    Index total = 0;
    for (Index part = 0; part < parts; ++part) total += counts_[part * kBins + bin];
    return total;
  }

  // body(tile, r, the row's distances, its first column above the diagonal)
  template <class Body>
  FK_INLINE void each_row(const Side<T>& side, Index part, T* scratch, Body body) const {
    for (Index number = part; number < side.tiles.count(); number += parts_) {
      const Tile tile = side.tiles[number];
      const T* distances = side.tile(tile, scratch);
      for (int r = 0; r < tile.rows; ++r) body(tile, r, distances + r * kTile, tile.diagonal() ? r + 1 : 0);
    }
  }

  void count(Team team, const Side<T>& side, T* scratch, Key low, int shift) const {
    team.each(parts_, [&](Index part) {
      Index* counts = counts_ + part * kBins;
      std::fill_n(counts, kBins, 0);
      each_row(side, part, scratch, [=](Tile tile, int, const T* row, int first) {
        Key bins[kTile];
        for (int c = first / lanes * lanes; c < tile.columns; c += lanes) {
          const Keys keys = bits_as<Keys>(load(row + c));
          const Keys windowed = lesser(((keys - low) >> shift), filled<Keys>(Key{kAbove - kWindow})) + kWindow;
          store(bins + c, keys > 0 ? greater(windowed, filled<Keys>(Key{kBelow})) : Keys{});
        }
#pragma GCC unroll 4
        for (int c = first; c < tile.columns; ++c) ++counts[bins[c]];
      });
    });
  }

  template <class Body>
  void each_between(const Side<T>& side, Index part, T* scratch, Key low, Key high, Body body) const {
    each_row(side, part, scratch, [&](Tile tile, int r, const T* row, int first) {
      for (int c = first / lanes * lanes; c < tile.columns; c += lanes) {
        const Keys keys = bits_as<Keys>(load(row + c));
        for (unsigned hits = lanes_below<Key>(keys, filled<Keys>(high)) & ~lanes_below<Key>(keys, filled<Keys>(low));
             hits; hits &= hits - 1) {
          const int at = c + __builtin_ctz(hits);
          if (at >= first && at < tile.columns) body(tile.row + r, tile.column + at, row[at]);
        }
      }
    });
  }
};

}  // namespace fk::FK_PATH
