// Stage 2: the exact lower median of the positive distances.
//
// A sample of pairs brackets the median. One pass then counts the distances outside the bracket and collects those
// inside, among which the median is selected. If the bracket missed, or held too many, it moves and the pass repeats.
// Positive floats order as their bits do, so all of this works on those bits, as integer keys.
#pragma once

#include "cpu/distances.h"

namespace fk::FK_PATH {

template <class T>
class Median {
  using Key = typename Real<T>::Bits;
  using Keys = Vector<Key>;
  static constexpr int lanes = kLanes<T>;
  static constexpr Index kMostUnsampled = 2048;  // pairs that are simply all collected

  // How many distances are positive, and how many lie beyond each end of a bracket.
  struct Counts {
    Index positive, from_low, above_low, above_high, inside;
  };

  struct Shared {
    Key low, high, median;
    Counts counts;
    Index first_pair;
  };

 public:
  Median(Arena& arena, Index n, Index tile_budget) {
    const Index pairs = triangle(n - 1), most = 64 + tile_budget / 4 / sizeof(Key);
    // The bracket holds 4 / √samples of the pairs. This size balances taking samples against selecting.
    const double balanced = std::cbrt(static_cast<double>(pairs) * pairs) / 2;
    samples_ = pairs <= kMostUnsampled ? 0 : lesser(most, static_cast<Index>(balanced));
    capacity_ = lesser(most, samples_ ? static_cast<Index>(8 * pairs / std::sqrt(samples_)) : pairs);
    keys_ = arena.take<Key>(greater(2 * samples_, capacity_));
    shared_ = arena.take<Shared>(1);
  }

  // 0 where no distance is positive.
  T find(Team team, const Side<T>& side, T* scratch, T* more_scratch) const {
    bracket_by_sample(team, side);
    Key low = shared_->low, high = shared_->high;
    Key floor = 1, ceiling = infinity();  // the median is known to lie from one to the other
    for (;;) {
      count_and_collect(team, side, scratch, reinterpret_cast<Key*>(more_scratch), low, high);
      const Counts counts = shared_->counts;
      if (!counts.positive) return 0;
      const Index higher = counts.positive / 2;  // distances that come after the median
      const Key width = lesser<Key>(high - low + 1, infinity() / 2);
      if (higher >= counts.from_low) {
        high = ceiling = low - 1;
        low = high - lesser<Key>(2 * width, high - floor);
      } else if (higher >= counts.above_low) {
        return bits_as<T>(low);
      } else if (higher < counts.above_high) {
        low = floor = high + 1;
        high = low + lesser<Key>(2 * width, ceiling - low);
      } else if (higher < counts.above_low - counts.inside) {
        return bits_as<T>(high);
      } else if (counts.inside <= capacity_) {
        team.once(
            [&] { shared_->median = select(keys_, counts.inside, counts.above_low - 1 - higher, low, high, keys_); });
        return bits_as<T>(shared_->median);
      } else {
        low = floor = low + 1, ceiling = high - 1;
        high = low + (ceiling - low) / 2;
      }
      team.wait();  // all have read the counts
      team.once([&] { shared_->counts = {}; });
    }
  }

  // The least i·n + j among the pairs at the median distance.
  Index first_pair(Team team, const Side<T>& side, T* scratch) const {
    const T median = static_cast<T>(side.spread.median);
    team.each(side.tiles.count(), [&](Index number) {
      const Tile tile = side.tiles[number];
      const T* distances = side.tile(tile, scratch);
      for (int r = 0; r < tile.rows; ++r) {
        const T *row = distances + r * kTile, *end = row + tile.columns;
        const T* found = std::find(row + (tile.diagonal() ? r + 1 : 0), end, median);
        if (found == end) continue;
#pragma omp critical(fastkernels_median_pair)
        shared_->first_pair = lesser(shared_->first_pair, (tile.row + r) * side.tiles.n + tile.column + (found - row));
        return;
      }
    });
    return shared_->first_pair;
  }

 private:
  Index samples_, capacity_;
  Key* keys_;  // the sample and as much room again, and later what the bracket holds
  Shared* shared_;

  static Key infinity() { return bits_as<Key>(T{INFINITY}); }

  static Index count_up_to(const Key* keys, Index count, Key limit) {
    Keys above{};
    Index at = 0;
    for (; at + lanes <= count; at += lanes) count_above(above, load(keys + at), limit);
    return count - sum_lanes<Key>(above) - std::count_if(keys + at, keys + count, [=](Key key) { return key > limit; });
  }

  // The key of this rank, known to lie from `low` to `high`. Bisection has no branch on the data to mispredict.
  // Every few steps, the keys that are still in range move to `room`, which may be where they are.
  static Key select(const Key* keys, Index count, Index rank, Key low, Key high, Key* room) {
    for (;;) {
      for (int step = 0; step < 4; ++step) {
        if (low == high) return low;
        const Key middle = low + (high - low) / 2;
        const bool enough = count_up_to(keys, count, middle) > rank;
        high = enough ? middle : high;
        low = enough ? low : middle + 1;
      }
      const Index below = count_up_to(keys, count, low - 1);
      Key* end = room;
      Index at = 0;
      for (; at + lanes <= count; at += lanes) end = append_between(end, load(keys + at), low - 1, high + 1);
      for (; at < count; ++at) {
        const Key key = *end = keys[at];
        end += low <= key && key <= high;
      }
      keys = room, count = end - room, rank -= below;
    }
  }

  static FK_INLINE Key* append_between(Key* to, Keys keys, Key low, Key high) {
    return append_lanes(to, keys,
                        lanes_below<Key>(filled<Keys>(low), keys) & lanes_below<Key>(keys, filled<Keys>(high)));
  }

  void bracket_by_sample(Team team, const Side<T>& side) const {
    constexpr Index run = 256;
    team.each(blocks_of(samples_, run), [&](Index task) {
      const Index first = task * run, count = lesser(samples_ - first, run);
      Pair pairs[run];
      for (Index at = 0; at < count; ++at) {
        pairs[at] = sample_pair(first + at, side.tiles.n);
        if (side.kept) __builtin_prefetch(side.address(pairs[at]));
      }
      for (Index at = 0; at < count; ++at) keys_[first + at] = bits_as<Key>(side.entry(pairs[at]));
    });
    team.once([&] {
      const Index zeros = count_up_to(keys_, samples_, 0);
      const BracketRanks ranks(samples_ - zeros);
      const auto ranked = [&](Index rank, Key least) {
        return select(keys_, samples_, zeros + rank, least, infinity(), keys_ + samples_);
      };
      const Key low = ranks.low < 0 ? 1 : ranked(ranks.low, 1);
      const Key high = zeros + ranks.high >= samples_ ? infinity() : ranked(ranks.high, low);
      *shared_ = {low, high, 0, {}, INT64_MAX};
    });
  }

  static Counts count_tile(Tile tile, const T* distances, Key* collected, Key low, Key high) {
    Keys positive{}, from_low{}, above_low{}, above_high{};
    Key* end = collected;
    StripBuffer<T> masked;
    each_strip<T>(tile, [&](Strip<T> strip) {
      const auto count = [&](Vector<T> distance) {
        const Keys keys = bits_as<Keys>(distance);
        count_above(positive, keys, Key{0});
        count_above(from_low, keys, low - 1);
        count_above(above_low, keys, low);
        count_above(above_high, keys, high);
        end = append_between(end, keys, low, high);
      };
      if (!tile.diagonal() && tile.columns % lanes == 0) {
        return strip.each_vector([&](int r, int c) { count(strip.read(distances, r, c)); });
      }
      strip.each_vector([&](int r, int c) { store(masked.data + r * kTile + c, strip.read(distances, r, c)); });
      strip.clear_outside(masked.data);
      strip.each_vector([&](int r, int c) { count(masked(r, c)); });
    });
    return {sum_lanes<Key>(positive), sum_lanes<Key>(from_low), sum_lanes<Key>(above_low), sum_lanes<Key>(above_high),
            end - collected};
  }

  // Keys strictly between `low` and `high` are collected, so ties at either end take no room. Their order varies from
  // run to run, which selection does not see.
  void count_and_collect(Team team, const Side<T>& side, T* scratch, Key* collected, Key low, Key high) const {
    team.each(side.tiles.count(), [&](Index number) {
      const Tile tile = side.tiles[number];
      const T* distances = side.tile(tile, scratch);
      const Counts found = count_tile(tile, distances, collected, low, high);
      const auto add = [](Index& total, Index more) { return __atomic_fetch_add(&total, more, __ATOMIC_RELAXED); };
      Counts& counts = shared_->counts;
      add(counts.positive, found.positive);
      add(counts.from_low, found.from_low);
      add(counts.above_low, found.above_low);
      add(counts.above_high, found.above_high);
      const Index place = add(counts.inside, found.inside);
      if (place + found.inside <= capacity_) std::copy_n(collected, found.inside, keys_ + place);
    });
  }
};

}  // namespace fk::FK_PATH
