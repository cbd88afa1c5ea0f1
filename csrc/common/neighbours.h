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

  // With a split, a distance across the sets is compared with one within a set, and ties where a row is in both. A
  // Gram product rounds those two apart. So a distance within this share of a radius is taken from the rows'
  // difference, as all in the lists are, which gives equal rows the same bits wherever they lie.
  FK_INLINE T doubt() const { return split ? T{0x1p-7} : T{0}; }

  // No pair further apart than this matters to a row of this radius.
  template <class V>
  FK_INLINE V reach(V radius) const {
    return radius * (1 + doubt());
  }

  // Whether a pair that is within reach of one of its rows needs its distance from their difference.
  FK_INLINE bool is_in_doubt(NeighbourPass pass, Index i, Index j, T distance) const {
    const auto is_near = [&](T radius) { return std::abs(distance - radius) <= doubt() * radius; };
    return split && (pass == NeighbourPass::nearest || is_near(radius(i)) || is_near(radius(j)));
  }

  // Row i meets row j, in a pass that `needs` them. Ties go by the rows' order, so the order of the meetings doesn't
  // matter.
  FK_INLINE void meet(NeighbourPass pass, Index i, Index j, T distance) const {
    if (pass == NeighbourPass::inside) {
      // A row that is repeated has a radius of zero, which still holds its copies.
      inside[2 * i] += distance < radius(i) || distance == 0;
      inside[2 * i + 1] += distance < radius(j) || distance == 0;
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
