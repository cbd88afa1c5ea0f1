// The last stage of `centred_kernel`: x's centred kernel matrix, written out in full.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <Kernel kX, class T>
FK_KERNEL write_centred(FK_ARGUMENT Workspace<T> space, Panel panel) {
  const UpperTile tile(space.table, panel, block());
  const Fragment<T> x = entries_of(space, tile, panel, 0, tile.band, tile.column_band);
  const Term<T>& term = *space.terms_of(tile);
  const T *u = space.rows(tile, 0).vector(kOffsetX), *norms = space.norms[0] + tile.first_row;
  T* out = static_cast<T*>(space.call.centred) + tile.first_entry;
  Fragment<T> centred{};
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    const T entry = i == j ? centred_diagonal(space.call, term, norms, u, i)
                           : evaluate<kX>(term.radial[0], x(r, c)).value + (u[i] + u[j]);
    centred(r, c) = term.finite ? entry : NAN;
  });
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (i <= j) out[i * tile.n + j] = out[j * tile.n + i] = centred(r, c);
  });
}

}  // namespace fk::FK_PATH
