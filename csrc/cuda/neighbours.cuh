// The only stage after the distances, for `neighbours`.
#pragma once

#include "common/neighbours.h"
#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// A thread has one row, and goes through that row's part of the stored tiles.
template <class T>
FK_KERNEL meet_neighbours(FK_ARGUMENT Workspace<T> space, Panel panel, NeighbourPass pass) {
  const Slice slice = space.table.slices[0];
  const Index i = panel.first_row() + block() * kThreads + thread(), band = i / kTile;
  if (i >= slice.n) return;
  const NeighbourLists<T> lists(space.call.neighbours);
  T radius = lists.radius(i);
  for (Index other = panel.first_band; other < (band < panel.end_band ? slice.bands() : panel.end_band); ++other) {
    const Index first = other * kTile, last = first + last_line(first, slice.n);
    if (!lists.needs(pass, i, i, first, last)) continue;
    const T* tile = space.tiles[0] + space.place(slice, panel, lesser(band, other), greater(band, other)) * kTileArea;
    for (Index j = first; j <= last; ++j) {
      const T distance = tile[lesser(i, j) % kTile * kTile + greater(i, j) % kTile];
      if (j == i || distance > (pass == NeighbourPass::inside ? greater(radius, lists.radius(j)) : radius)) continue;
      lists.meet(pass, i, j, distance);
      radius = lists.radius(i);
    }
  }
}

}  // namespace fk::FK_PATH
