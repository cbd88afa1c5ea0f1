// The last stage of `centred_kernel`: x's centred kernel matrix, written out in full.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

template <class T>
void write_centred(Team team, const Workspace<T>& space) {
  const Index n = space.slice.n;
  const auto out = Matrix<T>::row_major(space.call.centred, space.slice.start, n);
  const T* u = space.rows(0).vector(kOffsetX);
  team.each(space.tiles.count(), [&](Index number) {
    const Tile tile = space.tiles[number];
    const T* x = space.sides[0].tile(tile, space.scratch(team, 0));
    T* centred = space.scratch(team, 1);
    StripBuffer<T> k;
    each_strip<T>(tile, [&](Strip<T> strip) {
      space.evaluate(0, 0, strip, x, k);
      T* rows = centred + strip.row * kTile;
      strip.each_vector([&](int r, int c) {
        store(rows + r * kTile + c, k(r, c) + (u[tile.row + strip.row + r] + load(u + tile.column + c)));
      });
      strip.clear_outside(rows);
    });
    tile.diagonal() ? mirror_upper(tile, centred) : transpose_tile(out, centred, tile);
    for (int r = 0; r < tile.rows; ++r) {
      T* row = out.at(tile.row + r, tile.column);
      for (int c = 0; c < tile.columns; c += kLanes<T>) store(row + c, load(centred + r * kTile + c), tile.columns - c);
      if (tile.diagonal()) row[r] = centred_diagonal(space.call, space.terms[0], space.sides[0].norms, u, tile.row + r);
    }
  });
}

}  // namespace fk::FK_PATH
