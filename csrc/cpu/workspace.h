// One problem's memory, which the later stages share.
#pragma once

#include "common/variance.h"
#include "cpu/median.h"

namespace fk::FK_PATH {

constexpr int kScratchTiles = 4;            // per thread: distances and weights, for each side
constexpr Index kMostSumBytes = 256 << 20;  // row sums come in a part per thread, up to this size
constexpr Index kPanelsPerTask = 3;         // of the gradient product: more tasks than rows of tiles alone give

template <class T>
struct Workspace {
  const Dependence& call;
  Slice slice;
  Triangle tiles;
  bool keeps;
  Side<T> sides[2];
  Median<T> median;
  Matrix<T> gradients[2];
  Term<T>* terms;
  Index stride, parts, slots;
  Index task_panels, scratch_elements;
  double *sums, *slopes;
  T *vectors, *scratch_tiles, *centred_rows;
  Index* by_class;  // the rows in the order of their labels

  Workspace(Arena& arena, const Dependence& call, Slice slice, int threads, Index tile_budget)
      : call(call),
        slice(slice),
        tiles{slice.n},
        keeps(2 * tiles.count() * kTileArea * static_cast<Index>(sizeof(T)) <= tile_budget),
        sides{make_side(arena, 0), make_side(arena, 1)},
        median(arena, slice.n, threads, tile_budget) {
    const Index count = call.options.terms;
    Index widest = 0;  // of the sides with a gradient
    for (int side = 0; side < 2; ++side) {
      gradients[side] = Matrix<T>::row_major(call.gradient[side], slice.start, call.width[side]);
      if (call.gradient[side]) widest = greater(widest, call.width[side]);
    }
    const Index room[2] = {sides[0].packed_elements(threads), sides[1].packed_elements(threads)};
    const Index rows_room = Matrix<T>::elements(slice.n, widest);
    centred_rows = arena.take<T>(keeps ? greater(rows_room, greater(room[0], room[1])) : rows_room);
    for (int side = 0; side < 2; ++side) sides[side].packed = keeps ? centred_rows : arena.take<T>(room[side]);

    stride = round_up(slice.n, kPadding);
    parts = lesser<Index>(threads, lesser(tiles.count(), 1 + kMostSumBytes / (count * kSums * stride * 8)));
    slots = keeps ? parts : tiles.side();
    task_panels = keeps ? kPanelsPerTask : greater<Index>(1, blocks_of(widest, kTile));
    scratch_elements = (kScratchTiles + task_panels) * kTileArea;
    terms = arena.take<Term<T>>(count);
    sums = arena.take<double>(parts * count * kSums * stride);
    slopes = arena.take<double>(slots * count * 2);
    vectors = arena.take<T>(count * kRowVectors * stride);
    scratch_tiles = arena.take<T>(threads * scratch_elements);
    by_class = arena.take<Index>(slice.n);
  }

  TermRows<T> rows(Index term) const {
    return {sums + term * kSums * stride, vectors + term * kRowVectors * stride, stride,
            call.options.terms * kSums * stride, static_cast<int>(parts)};
  }

  T* scratch(Team team, int tile) const { return scratch_tiles + team.rank * scratch_elements + tile * kTileArea; }

  // body(tile, x's entries, y's entries) for one part's tiles.
  template <class Body>
  FK_INLINE void each_tile_of(Team team, Index part, Body body) const {
    for (Index number = part; number < tiles.count(); number += parts) {
      const Tile tile = tiles[number];
      body(tile, sides[0].tile(tile, scratch(team, 0)), sides[1].tile(tile, scratch(team, 1)));
    }
  }

 private:
  Side<T> make_side(Arena& arena, int side) const {
    return Side<T>(arena, slice.n, call.width[side],
                   Matrix<T>::row_major(call.input[side], slice.start, call.width[side]),
                   call.labels ? call.labels + slice.start : nullptr, call.options.kernel == Kernel::linear, keeps);
  }
};

// Ones, but for zeros on the matrix's diagonal, beyond its last column and, with `upper`, below the diagonal.
template <class T>
class TileMask {
 public:
  explicit TileMask(Tile tile, bool upper = false) {
    for (int c = 0; c < kTile; ++c) inside_[c] = c < tile.columns;
    std::fill_n(hole_, 2 * kTile, T{1});
    if (tile.diagonal()) std::fill(hole_ + (upper ? 0 : kTile), hole_ + kTile + 1, T{0});
  }
  FK_INLINE Vector<T> operator()(int r, int c) const { return load(inside_ + c) * load(hole_ + kTile + c - r); }

 private:
  alignas(kVectorBytes) T inside_[kTile], hole_[2 * kTile];
};

}  // namespace fk::FK_PATH
