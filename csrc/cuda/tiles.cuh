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
                               const Fragment<T>& gram, bool counts) {
  const Fragment<T> distances = distances_from(gram, space, tile, side);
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
template <class T>
FK_TILE_KERNEL(T)
store_own_tiles(FK_ARGUMENT Workspace<T> space, Panel panel, SideRange sides, bool counts) {
  const Index task = block() / space.splits, split = block() % space.splits;
  const UpperTile tile(space.table, panel, task / sides.count);
  const int side = sides.first + static_cast<int>(task % sides.count);
  if (space.state(tile.problem, side).library) return;
  const Input<T> x = space.input(tile, side);
  const Index depth = round_up(blocks_of(x.width, space.splits), kSlabDepth<T>);
  Fragment<T> gram = own_gram(x, tile, split * depth, lesser(x.width, (split + 1) * depth));
  if (space.splits > 1) {
    T* parts = space.split_tiles + task * space.splits * kTileArea;
    store_tile(parts + split * kTileArea, gram);
    if (!arrives_last(space.split_tickets[task], 1, space.splits)) return;
    gram = {};
    for (int part = 0; part < space.splits; ++part) gram += load_tile(parts + Index{part} * kTileArea);
  }
  store_distances(space, panel, tile, side, gram, counts);
}

template <class T>
FK_TILE_KERNEL(T)
store_library_tiles(FK_ARGUMENT Workspace<T> space, Panel panel, int side, bool counts) {
  const UpperTile tile(space.table, panel, block());
  if (!space.state(tile.problem, side).library) return;
  store_distances(space, panel, tile, side, library_gram(space, panel, tile, side), counts);
}

// Whether halves can go uncentred is known only on the device. So both sources are queued for them, and each
// problem's blocks return from the one that does not apply.
template <class T>
void store_tiles(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, bool counts) {
  SideRange own{0, 0};
  for (int side = 0; side < space.sides; ++side) {
    if (space.library[side]) {
      multiply_gram(runtime, space, panel, side);
      launch(runtime, store_library_tiles<T>, panel.tiles, space, panel, side, counts);
    }
    if (!space.library[side] || is_half(space.call.format[side])) own = {own.count ? own.first : side, own.count + 1};
  }
  launch(runtime, store_own_tiles<T>, panel.tiles * own.count * space.splits, space, panel, own, counts);
}

}  // namespace fk::FK_PATH
