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
    keys_ = arena.take<Key>(greater(samples_, capacity_));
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
        team.once([&] { shared_->median = select(counts.inside, counts.above_low - 1 - higher, low, high); });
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
  Key* keys_;  // the sample, and later what the bracket holds
  Shared* shared_;

  static Key infinity() { return bits_as<Key>(T{INFINITY}); }

  // How many of the first `count` keys are at most `limit`.
  Index count_up_to(Index count, Key limit) const {
    Keys above{};
    Index at = 0;
    for (; at + lanes <= count; at += lanes) above = load(keys_ + at) > limit ? above + 1 : above;
    return count - sum_lanes<Key>(above) -
           std::count_if(keys_ + at, keys_ + count, [=](Key key) { return key > limit; });
  }

  // The key of this rank, known to lie from `low` to `high`. Bisection has no branch on the data to mispredict.
  Key select(Index count, Index rank, Key low, Key high) const {
    while (low < high) {
      const Key middle = low + (high - low) / 2;
      const bool enough = count_up_to(count, middle) > rank;
      high = enough ? middle : high;
      low = enough ? low : middle + 1;
    }
    return low;
  }

  void bracket_by_sample(Team team, const Side<T>& side) const {
    constexpr Index run = 256;
    team.each(blocks_of(samples_, run), [&](Index task) {
      for (Index at = task * run; at < lesser(samples_, (task + 1) * run); ++at) {
        keys_[at] = bits_as<Key>(side.entry(sample_pair(at, side.tiles.n)));
      }
    });
    team.once([&] {
      const Index zeros = count_up_to(samples_, 0);
      const BracketRanks ranks(samples_ - zeros);
      const Key low = ranks.low < 0 ? 1 : select(samples_, zeros + ranks.low, 1, infinity());
      const Key high =
          zeros + ranks.high >= samples_ ? infinity() : select(samples_, zeros + ranks.high, low, infinity());
      *shared_ = {low, high, 0, {}, INT64_MAX};
    });
  }

  // Keys strictly between `low` and `high` are collected, so ties at either end take no room. Their order varies from
  // run to run, which selection does not see.
  void count_and_collect(Team team, const Side<T>& side, T* scratch, Key* collected, Key low, Key high) const {
    team.each(side.tiles.count(), [&](Index number) {
      const Tile tile = side.tiles[number];
      const T* distances = side.tile(tile, scratch);
      Keys positive{}, from_low{}, above_low{}, above_high{};
      Key* end = collected;
      with_mask<T>(tile, true, [&](const auto& mask) {
        for (int r = 0; r < tile.rows; ++r) {
          for (int c = tile.diagonal() ? r / lanes * lanes : 0; c < tile.columns; c += lanes) {
            const Keys keys = bits_as<Keys>(mask(r, c, load(distances + r * kTile + c)));
            positive = keys > 0 ? positive + 1 : positive;
            from_low = keys >= low ? from_low + 1 : from_low;
            above_low = keys > low ? above_low + 1 : above_low;
            above_high = keys > high ? above_high + 1 : above_high;
            end = append_lanes(end, keys,
                               lanes_below<Key>(filled<Keys>(low), keys) & lanes_below<Key>(keys, filled<Keys>(high)));
          }
        }
      });
      const auto add = [](Index& total, Index more) { return __atomic_fetch_add(&total, more, __ATOMIC_RELAXED); };
      Counts& counts = shared_->counts;
      add(counts.positive, sum_lanes<Key>(positive));
      add(counts.from_low, sum_lanes<Key>(from_low));
      add(counts.above_low, sum_lanes<Key>(above_low));
      add(counts.above_high, sum_lanes<Key>(above_high));
      const Index place = add(counts.inside, end - collected);
      if (place + (end - collected) <= capacity_) std::copy(collected, end, keys_ + place);
    });
  }
};

}  // namespace fk::FK_PATH
