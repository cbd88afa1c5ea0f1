// The table through which one launch serves a whole ragged batch.
#pragma once

#include "cuda/product.cuh"

namespace fk::FK_PATH {

// A band is 64 rows of one problem. Each `first_` field counts what the problems before this one hold.
struct Slice {
  Index problem, n, first_row, first_band, first_tile, first_entry;
  Index room;  // the rows that it has, and that the host lays out. It is more than n where some are not in use

  FK_INLINE Index bands() const { return blocks_of(room, kTile); }
  // The upper triangle's tiles are numbered along each band in turn, so a run of bands is a run of tiles.
  FK_INLINE Index tile_number(Index band, Index column_band) const {
    return band * bands() - triangle(band) + column_band;
  }
  FK_INLINE Slice next(Index size) const {
    return {problem + 1,
            size,
            first_row + room,
            first_band + bands(),
            first_tile + triangle(bands()),
            first_entry + room * room,
            size};
  }
};

struct Table {
  Slice* slices;
  Slice total;  // as if of one more problem
  Index most_bands;

  // The problem that holds this band, or this tile.
  FK_DEVICE Slice of_band(Index band) const {
    return find([=](const Slice& slice) { return slice.first_band <= band; });
  }
  FK_DEVICE Slice of_tile(Index tile) const {
    return find([=](const Slice& slice) { return slice.first_tile <= tile; });
  }

  template <class Reaches>
  FK_DEVICE Slice find(Reaches reaches) const {
    Index low = 0, high = total.problem;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (reaches(slices[middle]) ? low : high) = middle;
    }
    return slices[low];
  }
};

// This block's band, in a grid of `ways` blocks for each.
struct Band : Slice {
  Index row, way;

  FK_DEVICE Band(const Table& table, Index ways) : Slice(table.of_band(block() / ways)) {
    row = (block() / ways - first_band) * kTile;
    way = block() % ways;
  }

  // With kRowWays ways, each warp has one row, which may lie beyond the last.
  FK_DEVICE Index warp_row() const { return row + way * kWarps + warp(); }
};

constexpr int kRowWays = kTile / kWarps;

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

// As in Dependence.
struct RowsInUse {
  const Index* used;
  bool unbiased;
};

static FK_KERNEL start_batch(FK_ARGUMENT Sizes given, Slice* slices, Cleared cleared, RowsInUse rows) {
  const Index task = block() * kThreads + thread(), repeat = task / given.count;
  for (Index word = task; word < cleared.count; word += Index{gridDim.x} * kThreads) cleared.words[word] = 0;
  if (repeat >= given.repeats) return;
  Slice slice = given.first;
  for (int at = 1; at <= task % given.count; ++at) slice = slice.next(given.sizes[at]);
  slice.problem += repeat * given.period.problem;
  slice.first_row += repeat * given.period.first_row;
  slice.first_band += repeat * given.period.first_band;
  slice.first_tile += repeat * given.period.first_tile;
  slice.first_entry += repeat * given.period.first_entry;
  if (rows.used) slice.n = rows_in_use(rows.used[slice.problem], slice.room, rows.unbiased);
  slices[slice.problem] = slice;
}

inline Slice totals_of(const Batch& batch, Index problems) {
  Slice slice{0, batch.size(0), 0, 0, 0, 0, batch.size(0)};
  while (slice.problem < problems) slice = slice.next(batch.size(slice.problem + 1));
  return slice;
}

inline Table take_table(Arena& arena, const Batch& batch) {
  Table table{arena.take<Slice>(batch.count()), totals_of(batch, batch.count()), 0};
  for (const Index n : batch.sizes) table.most_bands = greater(table.most_bands, blocks_of(n, kTile));
  return table;
}

inline void write_table(const Runtime& runtime, const Batch& batch, const Table& table, Cleared cleared = {},
                        RowsInUse rows = {}) {
  const Index count = static_cast<Index>(batch.sizes.size());
  for (Index first = 0; first < count; first += Sizes::kMost) {
    Sizes given{totals_of(batch, first),
                totals_of(batch, count),
                batch.repeats,
                static_cast<int>(lesser<Index>(Sizes::kMost, count - first)),
                {}};
    for (int at = 0; at < given.count; ++at) given.sizes[at] = static_cast<int>(batch.sizes[first + at]);
    const Index threads = greater(given.count * batch.repeats, cleared.count / 8);
    launch(runtime, start_batch, blocks_of(threads, kThreads), given, table.slices, cleared, rows);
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
