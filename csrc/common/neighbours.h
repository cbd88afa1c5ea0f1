// A row's list of its nearest others. Whoever adds to a list is the only one to touch it meanwhile.
#pragma once

#include "common/indexing.h"

namespace fk::FK_PATH {

// The first pass over the tiles fills the lists. With a split, a second counts the rows within each radius.
enum class NeighbourPass { nearest, inside };

template <class T>
struct NeighbourLists : Neighbours {
  FK_INLINE explicit NeighbourLists(const Neighbours& given) : Neighbours(given) {}

  FK_INLINE T radius(Index i) const { return static_cast<const T*>(distances)[(i + 1) * count - 1]; }
  FK_INLINE bool in_one_set(Index i, Index j) const { return (i < split) == (j < split); }

  // Whether a tile with these first and last rows and columns has a pair for this pass.
  FK_INLINE bool needs(NeighbourPass pass, Index row, Index last_row, Index column, Index last_column) const {
    const bool is_uniform = in_one_set(row, last_row) && in_one_set(column, last_column);
    return !is_uniform || in_one_set(row, column) == (pass == NeighbourPass::nearest);
  }

  // Row i meets row j. Ties go by the rows' order, so the order of the meetings doesn't matter.
  FK_INLINE void meet(NeighbourPass pass, Index i, Index j, T distance) const {
    if (in_one_set(i, j) != (pass == NeighbourPass::nearest)) return;
    if (pass == NeighbourPass::inside) {
      inside[2 * i] += distance < radius(i), inside[2 * i + 1] += distance < radius(j);
      return;
    }
    T* near = static_cast<T*>(distances) + i * count;
    Index *others = rows + i * count, place = count;
    for (; place > 0 && (distance < near[place - 1] || (distance == near[place - 1] && j < others[place - 1]));
         --place) {
      if (place < count) near[place] = near[place - 1], others[place] = others[place - 1];
    }
    if (place < count) near[place] = distance, others[place] = j;
  }
};

}  // namespace fk::FK_PATH
