// The last stage of `centred_kernel`: x's centred kernel matrix, written out in full.
#pragma once

#include "cuda/distances.cuh"

namespace fk::FK_PATH {

template <Kernel kX, class T>
FK_KERNEL write_centred(FK_ARGUMENT Workspace<T> space) {
  const UpperTile tile(space.table, 1);
  const Fragment<T> x = entries_of(space, tile, 0, tile.row, tile.column);
  const Term<T>& term = *space.terms_of(tile);
  const T *u = space.rows(tile, 0).vector(kOffsetX), *norms = space.norms[0] + tile.first_row;
  T* out = static_cast<T*>(space.call.centred) + tile.first_entry;
  each_inside(tile.row, tile.column, tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (i > j) return;
    const T entry = i == j ? centred_diagonal(space.call, term, norms, u, i)
                           : evaluate<kX>(term.radial[0], x(r, c)).value + (u[i] + u[j]);
    out[i * tile.n + j] = out[j * tile.n + i] = term.finite ? entry : NAN;
  });
}

}  // namespace fk::FK_PATH
