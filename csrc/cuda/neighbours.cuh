// The only stage after the distances, for `neighbours`.
#pragma once

#include "common/neighbours.h"
#include "cuda/entries.cuh"

namespace fk::FK_PATH {

constexpr int kMeetingRows = kWarp;  // of one block. In a mirrored tile they fill a whole line of memory

// The distances from a block's rows to a tile's others. The spare column spreads a mirrored store over the banks.
template <class T>
struct Meeting {
  T distances[kMeetingRows][kTile + 1];
};

// Neighbouring lanes read neighbouring addresses, whichever way the tile has the rows.
template <class T>
FK_DEVICE void stage_meeting(const Workspace<T>& space, const Tile& tile, bool mirrored, int first_row) {
  const Entries<T> entries(space, tile, 0);
  Meeting<T>& meeting = shared<Meeting<T>>();
#pragma unroll 8
  for (int at = thread(); at < kMeetingRows * kTile; at += kThreads) {
    const int own = mirrored ? at % kMeetingRows : at / kTile, other = mirrored ? at / kMeetingRows : at % kTile;
    const int row = mirrored ? other : first_row + own, column = mirrored ? first_row + own : other;
    meeting.distances[own][other] = entries.at(tile, lesser(row, tile.rows() - 1), lesser(column, tile.columns() - 1));
  }
}

// A warp passes over row i's distances to the rows from `first` on, 32 at a time. The few within reach meet it in turn.
template <class T>
FK_DEVICE void meet_row(const Workspace<T>& space, NeighbourPass pass, int i, int first, int count,
                        const T* distances) {
  const NeighbourLists<T> lists(space.call.neighbours);
  T radius = __shfl_sync(kWholeWarp, lane() == 0 ? lists.radius(i) : T{0}, 0);
  for (int start = 0; start < count; start += kWarp) {
    const int line = lesser(start + lane(), count - 1), j = first + line;
    const T reach = lists.reach(pass == NeighbourPass::inside ? greater(radius, lists.radius(j)) : radius);
    const bool is_candidate =
        start + lane() < count && j != i && lists.needs(pass, i, i, j, j) && distances[line] <= reach;
    for (unsigned lanes = __ballot_sync(kWholeWarp, is_candidate); lanes; lanes &= lanes - 1) {
      const int at = start + __ffs(lanes) - 1, other = first + at;
      T met = distances[at];
      if (pass == NeighbourPass::nearest && met > lists.reach(radius)) continue;  // the radius has shrunk since
      if (lists.is_in_doubt(pass, i, other, met))
        met = space.with_input(0, [&](auto x) { return x.distance({i, other}); });
      if (lane() == 0) lists.meet(pass, i, other, met), radius = lists.radius(i);
      radius = __shfl_sync(kWholeWarp, radius, 0);
    }
  }
}

template <class T>
FK_KERNEL meet_neighbours(FK_ARGUMENT Workspace<T> space, Slab slab, NeighbourPass pass) {
  const int top = static_cast<int>(blockIdx.x) * kMeetingRows, n = space.n(), rows = lesser(kMeetingRows, n - top);
  const NeighbourLists<T> lists(space.call.neighbours);
  each_tile_of_rows(space.cover, slab, 0, n, top / kTile, [&](const Tile& tile, bool mirrored) {
    const int first = mirrored ? tile.row : tile.column, count = mirrored ? tile.rows() : tile.columns();
    if ((mirrored && tile.is_diagonal()) || !lists.needs(pass, top, top + rows - 1, first, first + count - 1)) return;
    stage_meeting(space, tile, mirrored, top % kTile);
    __syncthreads();  // the distances are staged
#pragma unroll 1
    for (int r = warp(); r < rows; r += kWarps)
      meet_row(space, pass, top + r, first, count, shared<Meeting<T>>().distances[r]);
    __syncthreads();  // and are free
  });
}

}  // namespace fk::FK_PATH
