// The last stage of `centred_kernel`: x's centred kernel matrix, written out in full.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

template <Kernel kX, class T>
void write_centred(Team team, const Workspace<T>& space) {
  const Index n = space.slice.n;
  const auto out = Matrix<T>::row_major(space.call.centred, space.slice.start, n);
  const Term<T>& term = space.terms[0];
  const T* u = space.rows(0).vector(kOffsetX);
  team.each(space.tiles.count(), [&](Index number) {
    const Tile tile = space.tiles[number];
    const Radial<T> radial = term.radial[0];
    const T* x = space.sides[0].tile(tile, space.scratch(team, 0));
    T* centred = space.scratch(team, 1);
    for (int r = 0; r < tile.rows; ++r) {
      const Index i = tile.row + r;
      T* row = out.at(i, tile.column);
      for (int c = 0; c < tile.columns; c += kLanes<T>) {
        const auto entry = evaluate<kX>(radial, load(x + r * kTile + c)).value + (u[i] + load(u + tile.column + c));
        store(centred + r * kTile + c, entry);
        store(row + c, entry, tile.columns - c);
      }
      if (tile.diagonal()) row[r] = centred_diagonal(space.call, term, space.sides[0].norms, u, i);
    }
    if (!tile.diagonal()) transpose_tile(out, centred, tile);
  });
}

}  // namespace fk::FK_PATH
