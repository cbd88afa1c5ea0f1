// One problem's memory, which the later stages share.
#pragma once

#include "common/variance.h"
#include "cpu/median.h"
#include "cpu/stages.h"

namespace fk::FK_PATH {

constexpr int kScratchTiles = 3;            // per thread: each side's distances, and an operand
constexpr Index kMostSumBytes = 256 << 20;  // row sums come in a part per thread, up to this size

// body(tile, slot) for the whole triangle, where no two that run at once share a row or a slot. So sums over a tile's
// rows and columns need no atomics, and have one order. Bands form groups, and in round r the groups a and b meet if
// a + b ≡ r.
template <class Body>
void each_tile_apart(Team team, Triangle tiles, Body body) {
  // Larger groups reuse more of the cache, and smaller ones give every thread several tasks in a round.
  const Index group_rows = kTile * std::clamp<Index>(tiles.side() / (16 * team.size), 1, 4);
  const Index groups = blocks_of(tiles.n, group_rows);
  for (Index round = 0; round < groups; ++round) {
    team.each(groups, [&](Index a) {
      const Index b = (round + groups - a) % groups;
      for (Index column = b * group_rows; a <= b && column < lesser(tiles.n, (b + 1) * group_rows); column += kTile) {
        for (Index row = a * group_rows; row <= column && row < (a + 1) * group_rows; row += kTile) {
          body(tiles.at(row, column), a);
        }
      }
    });
  }
}

template <class T>
struct Workspace {
  const Dependence call;
  Slice slice;
  Triangle tiles;
  bool keeps;
  Side<T> sides[2];
  Median<T> median;
  AnyMatrix<T> gradients[2];
  Term<T>* terms;
  Index stride, parts, slots;
  double *sums, *slopes;
  T *vectors, *scratch_tiles;
  T* term_tiles;    // for each thread, a tile of M in each term
  T* product_rows;  // with kept tiles, the packed rows and later each thread's panel of X; otherwise WX
  T* mean;          // of one side's centred rows
  Index* by_class;  // the rows in the order of their labels

  Workspace(Arena& arena, const Dependence& whole, const Slice& slice, int threads, Index tile_budget)
      : call(call_for(whole, slice)),
        slice(slice),
        tiles{slice.n},
        keeps(2 * tiles.count() * kTileArea * static_cast<Index>(sizeof(T)) <= tile_budget),
        sides{make_side(arena, 0), make_side(arena, 1)},
        median(arena, slice.n, tile_budget) {
    const Index count = call.options.terms;
    Index widest = 0;  // of the sides with a gradient
    for (int side = 0; side < 2; ++side) {
      gradients[side] =
          AnyMatrix<T>::row_major(call.gradient[side], gradient_format(call.format[side]), call.width[side]);
      if (call.gradient[side]) widest = greater(widest, call.width[side]);
    }
    const Index room[2] = {sides[0].packed_elements(threads), sides[1].packed_elements(threads)};
    const Index panels_room = widest ? threads * tiles.side() * kTileArea : 0;
    product_rows =
        arena.take<T>(keeps ? std::max({panels_room, room[0], room[1]}) : Matrix<T>::elements(slice.n, widest));
    for (int side = 0; side < 2; ++side) sides[side].packed = keeps ? product_rows : arena.take<T>(room[side]);

    stride = round_up(slice.n, kPadding);
    parts = lesser<Index>(threads, lesser(tiles.count(), 1 + kMostSumBytes / (count * kSums * stride * 8)));
    slots = keeps ? parts : tiles.side();
    terms = arena.take<Term<T>>(count);
    sums = arena.take<double>(parts * count * kSums * stride);
    slopes = arena.take<double>(slots * count * 2);
    vectors = arena.take<T>(count * kRowVectors * stride);
    scratch_tiles = arena.take<T>(threads * kScratchTiles * kTileArea);
    mean = arena.take<T>(call.options.proportional ? round_up(widest, kTile) : 0);
    term_tiles = arena.take<T>(multiplies_vectors(call) ? threads * count * kTileArea : 0);
    by_class = arena.take<Index>(slice.n);
  }

  TermRows<T> rows(Index term) const {
    return {sums + term * kSums * stride, vectors + term * kRowVectors * stride, stride,
            call.options.terms * kSums * stride, static_cast<int>(parts)};
  }

  // W's row sums take the place of the kernels', which the statistics have used up by then.
  double* weight_sums(int side, Index part) const { return rows(0).sum(kSumX + side, part); }

  T* scratch(Team team, int tile) const { return scratch_tiles + (team.rank * kScratchTiles + tile) * kTileArea; }
  T* operand_panel(Team team) const { return product_rows + team.rank * tiles.side() * kTileArea; }

  // A strip of one side's kernel in one term, into one buffer, or into two with its slopes.
  template <class... Buffers>
  FK_INLINE void evaluate(int term, int side, Strip<T> strip, const T* entries, Buffers&... out) const {
    const Kernel kernel = call.input[side] ? call.options.kernel : Kernel::linear;
    evaluate_strip(kernel, terms[term].radial[side], strip, entries, out...);
  }

  // body(tile, x's entries, y's entries) for one part's tiles.
  template <class Body>
  FK_INLINE void each_tile_of(Team team, Index part, Body body) const {
    for (Index number = part; number < tiles.count() && !team.stopping(); number += parts) {
      const Tile tile = tiles[number];
      body(tile, sides[0].tile(tile, scratch(team, 0)), sides[1].tile(tile, scratch(team, 1)));
    }
  }

 private:
  Side<T> make_side(Arena& arena, int side) const {
    const auto input = AnyMatrix<T>::row_major(call.input[side], call.format[side], call.width[side]);
    return Side<T>(arena, {input, slice.places, slice.n, call.width[side], nullptr}, slice.labels, call.options.kernel,
                   keeps);
  }
};

}  // namespace fk::FK_PATH
