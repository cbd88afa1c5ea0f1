// The only stage after the distances, for `neighbours`.
#pragma once

#include "common/neighbours.h"
#include "cpu/workspace.h"

namespace fk::FK_PATH {

// From the difference of two rows of a caller's matrix, in several sums that overlap. It is not inlined, so that the
// compiler fuses its products and sums in one way for every pair.
template <class T>
__attribute__((noinline)) T distance_between(const Rows<T>& rows, Pair pair) {
  constexpr int lanes = kLanes<T>, kChains = 4;
  const auto square = rows.squared_difference();
  Vector<T> sums[kChains] = {};
  rows.matrix.visit([&](auto x) {
    const auto *a = x.data + rows.offsets()(pair.i), *b = x.data + rows.offsets()(pair.j);
    Index k = 0;
    for (; k + kChains * lanes <= rows.width; k += kChains * lanes) {
#pragma GCC unroll 4
      for (int at = 0; at < kChains; ++at)
        sums[at] += square(load(a + k + at * lanes), load(b + k + at * lanes), Vector<T>{});
    }
    for (; k < rows.width; k += lanes)
      sums[0] += square(load(a + k, rows.width - k), load(b + k, rows.width - k), Vector<T>{});
  });
  return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A pair matters only within the radius of one of its rows. Few are, and a vector's comparison passes over the others.
template <class T>
void meet_in_tile(const NeighbourLists<T>& lists, NeighbourPass pass, const Rows<T>& rows, Tile tile,
                  const T* distances) {
  constexpr int lanes = kLanes<T>;
  alignas(kVectorBytes) T radii[kTile] = {};
  for (int c = 0; c < tile.columns; ++c) radii[c] = lists.radius(tile.column + c);
  for (int r = 0; r < tile.rows; ++r, distances += kTile) {
    const Index i = tile.row + r;
    for (int c = tile.diagonal() ? r / lanes * lanes : 0; c < tile.columns; c += lanes) {
      const Vector<T> reach = lists.reach(greater(load(radii + c), filled<Vector<T>>(lists.radius(i))));
      for (unsigned bits = ~lanes_below<T>(reach, load(distances + c)) & ((1u << lanes) - 1); bits; bits &= bits - 1) {
        const int at = c + __builtin_ctz(bits);
        const Index j = tile.column + at;
        if (at >= tile.columns || j <= i || !lists.needs(pass, i, i, j, j)) continue;
        T distance = distances[at];
        if (lists.is_in_doubt(pass, i, j, distance)) distance = distance_between(rows, {i, j});
        lists.meet(pass, i, j, distance), lists.meet(pass, j, i, distance);
        radii[at] = lists.radius(j);
      }
    }
  }
}

template <class T>
void find_neighbours(Team team, const Workspace<T>& space) {
  const NeighbourLists<T> lists(space.call.neighbours);
  for (const NeighbourPass pass : {NeighbourPass::nearest, NeighbourPass::inside}) {
    if (pass == NeighbourPass::inside && !lists.split) return;
    each_tile_apart(team, space.tiles, [&](Tile tile, Index) {
      if (!lists.needs(pass, tile.row, tile.row + tile.rows - 1, tile.column, tile.column + tile.columns - 1)) return;
      meet_in_tile(lists, pass, space.sides[0].rows, tile, space.sides[0].tile(tile, space.scratch(team, 0)));
      team.interruption->advance(1.0 / space.tiles.count());
    });
  }
}

}  // namespace fk::FK_PATH
