// The table through which one launch serves a whole ragged batch.
#pragma once

#include "cuda/product.cuh"

namespace fk::FK_PATH {

// A strip is 64 rows of one problem. Each `first_` field counts what the problems before this one hold.
struct Slice {
  Index problem, n, first_row, first_strip, first_entry;
  Index room;  // the rows that it has, and that the host lays out. It is more than n where some are not kept

  FK_INLINE Index strips() const { return blocks_of(room, kPatch); }
  FK_INLINE Slice next(Index size) const {
    return {problem + 1, size, first_row + room, first_strip + strips(), first_entry + room * room, size};
  }
};

struct Table {
  Slice* slices;
  Slice total;  // as if of one more problem

  // The problem that holds this strip.
  FK_DEVICE Slice of_strip(Index strip) const {
    Index low = 0, high = total.problem;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (slices[middle].first_strip <= strip ? low : high) = middle;
    }
    return slices[low];
  }
};

// This block's strip, in a grid of `ways` blocks for each.
struct Strip : Slice {
  Index row, way;

  FK_DEVICE Strip(const Table& table, Index ways) : Slice(table.of_strip(block() / ways)) {
    row = (block() / ways - first_strip) * kPatch;
    way = block() % ways;
  }

  // With kRowWays ways, each warp has one row, which may lie beyond the last.
  FK_DEVICE Index warp_row() const { return row + way * kWarps + warp(); }
};

constexpr int kRowWays = kPatch / kWarps;

// Sizes travel as arguments. A copy from the host would wait for it, or outlive its source in a CUDA graph.
struct Sizes {
  static constexpr int kMost = 896;
  Slice first, period;  // the first problem here, and the totals of one repeat of all the sizes
  Index repeats;
  int count, sizes[kMost];
};

// The part of a workspace that starts as zero.
struct Cleared {
  Count* words;
  Index count;
};

static FK_KERNEL start_batch(FK_ARGUMENT Sizes given, Slice* slices, Cleared cleared) {
  const Index task = block() * kThreads + thread(), repeat = task / given.count;
  for (Index word = task; word < cleared.count; word += Index{gridDim.x} * kThreads) cleared.words[word] = 0;
  if (repeat >= given.repeats) return;
  Slice slice = given.first;
  for (int at = 1; at <= task % given.count; ++at) slice = slice.next(given.sizes[at]);
  slice.problem += repeat * given.period.problem;
  slice.first_row += repeat * given.period.first_row;
  slice.first_strip += repeat * given.period.first_strip;
  slice.first_entry += repeat * given.period.first_entry;
  slices[slice.problem] = slice;
}

inline Slice totals_of(const Batch& batch, Index problems) {
  Slice slice{0, batch.size(0), 0, 0, 0, batch.size(0)};
  while (slice.problem < problems) slice = slice.next(batch.size(slice.problem + 1));
  return slice;
}

inline Table take_table(Arena& arena, const Batch& batch) {
  return {arena.take<Slice>(batch.count()), totals_of(batch, batch.count())};
}

inline void write_table(const Runtime& runtime, const Batch& batch, const Table& table, Cleared cleared = {}) {
  const Index count = static_cast<Index>(batch.sizes.size());
  for (Index first = 0; first < count; first += Sizes::kMost) {
    Sizes given{totals_of(batch, first),
                totals_of(batch, count),
                batch.repeats,
                static_cast<int>(lesser<Index>(Sizes::kMost, count - first)),
                {}};
    for (int at = 0; at < given.count; ++at) given.sizes[at] = static_cast<int>(batch.sizes[first + at]);
    const Index threads = greater(given.count * batch.repeats, cleared.count / 8);
    launch(runtime, start_batch, blocks_of(threads, kThreads), given, table.slices, cleared);
    cleared = {};
  }
}

// Lays out a workspace twice: once to measure it, and once in memory from the caller's allocator.
template <class Make>
auto allocate(const Runtime& runtime, Make make) {
  Arena measure;
  make(measure);
  Arena arena(runtime.allocate(measure.bytes()));
  return make(arena);
}

}  // namespace fk::FK_PATH
