// Stores a panel's tiles of distances. Every later stage reads stored tiles, and none knows which product made them.
#pragma once

#include "cuda/distances.cuh"
#include "cuda/histogram.cuh"
#include "cuda/library.cuh"

namespace fk::FK_PATH {

// The sides that one launch takes.
struct SideRange {
  int first, count;
};

// With `counts`, this is also the first pass of the median's search.
template <class T>
FK_DEVICE void store_distances(const Workspace<T>& space, const Panel& panel, const UpperTile& tile, int side,
                               const Fragment<T>& entries, bool counts) {
  const Fragment<T> distances = off_diagonal(entries, tile);
  store_tile(space.tiles[side] + space.place(tile, panel, tile.band, tile.column_band) * kTileArea, distances);
  if (!counts) return;
  if (!space.state(tile.problem, side).search.done) {
    const Counter<T> counter(space, tile.problem, side);
    counter.add(tile, distances);
    counter.flush();
  }
  finish_counting(space, tile, 1, false);
}

// `splits` blocks share a tile's depth. The last to finish adds their parts, in a fixed order.
template <bool kGram, class T>
FK_TILE_KERNEL(T)
store_own_tiles(FK_ARGUMENT Workspace<T> space, Panel panel, SideRange sides, bool counts) {
  // A grid has under 2³¹ blocks, and narrow numbers leave the product its registers.
  const int task = static_cast<int>(block()) / space.splits, split = static_cast<int>(block()) % space.splits;
  const UpperTile tile(space.table, panel, task / sides.count);
  const int side = sides.first + task % sides.count;
  if (space.library[side] && !space.own_tiles[task / sides.count * space.sides + side]) return;
  const Index width = space.call.width[side], depth = round_up(blocks_of(width, space.splits), kSlabDepth<T>);
  const Index begin = split * depth, end = lesser(width, begin + depth);
  Fragment<T> entries = kGram ? own_gram(space, tile, side, begin, end) : own_distances(space, tile, side, begin, end);
  if (space.splits > 1) {
    T* parts = space.split_tiles + Index{task} * space.splits * kTileArea;
    store_tile(parts + split * kTileArea, entries);
    if (!arrives_last(space.split_tickets[task], 1, space.splits)) return;
    entries = {};
    for (int part = 0; part < space.splits; ++part) entries += load_tile(parts + Index{part} * kTileArea);
  }
  // The tile is looked up again, since holding it through the product would spill registers.
  store_distances(space, panel, UpperTile(space.table, panel, task / sides.count), side, entries, counts);
}

template <class T>
FK_TILE_KERNEL(T)
store_library_tiles(FK_ARGUMENT Workspace<T> space, Panel panel, int side, bool counts) {
  const UpperTile tile(space.table, panel, block());
  Fragment<T> entries = library_gram(space, panel, tile, side);
  const bool serves =
      !kind_of(space.call.options.kernel).of_distances || subtract_from_norms(entries, space, tile, side);
  if (thread() == 0) space.own_tiles[block() * space.sides + side] = !serves;
  if (serves) store_distances(space, panel, tile, side, entries, counts);
}

// Our own product follows the library's, for the tiles that have too many near pairs. Its other blocks return at once.
template <class T>
void store_tiles(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, bool counts) {
  const bool gram = !kind_of(space.call.options.kernel).of_distances;
  SideRange own{0, 0};
  for (int side = 0; side < space.sides; ++side) {
    if (space.library[side]) {
      multiply_gram(runtime, space, panel, side);
      launch(runtime, store_library_tiles<T>, panel.tiles, space, panel, side, counts);
    }
    if (!space.library[side] || !gram) own = {own.count ? own.first : side, own.count + 1};
  }
  launch(runtime, gram ? store_own_tiles<true, T> : store_own_tiles<false, T>, panel.tiles * own.count * space.splits,
         space, panel, own, counts);
}

}  // namespace fk::FK_PATH
