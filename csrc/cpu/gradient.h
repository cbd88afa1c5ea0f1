// Stage 4: W = ∂f/∂D, summed over the scales, and ∂f/∂X = 4 (diag(W1) − W) X.
//
// Kept tiles are overwritten by W. Otherwise each task sweeps a whole row of tiles, and needs no atomics.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

// One side's tile of W. Adds `copies` times each term's Σ W∘D to the slot's slopes.
template <Kernel kOwn, Kernel kOther, bool kVariance, class T>
__attribute__((noinline)) void weigh_tile(const Workspace<T>& space, int side, Tile tile, const T* own, const T* other,
                                          T* out, Index slot, double copies) {
  using V = Vector<T>;
  const TileMask<T> mask(tile);
  const int terms = space.call.options.terms;
  const T m = static_cast<T>(space.slice.n - 2);
  for (int number = 0; number < terms; ++number) {
    const Term<T>& term = space.terms[number];
    const Radial<T> own_radial = term.radial[side], other_radial = term.radial[1 - side];
    const T cross = term.cross, self = term.self[side];
    const TermRows<T> rows = space.rows(number);
    const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
    V slope{};
    for (int r = 0; r < tile.rows; ++r) {
      for (int c = 0; c < tile.columns; c += kLanes<T>) {
        const Index i = tile.row + r, j = tile.column + c, at = r * kTile + c;
        const V entry = load(own + at), l = evaluate<kOther>(other_radial, load(other + at)).value;
        const auto k = evaluate<kOwn>(own_radial, entry);
        V gradient = entry_gradient(cross, self, k.value, l, u[i], load(u + j));
        if constexpr (kVariance) gradient += variance_gradient(m, l, e[i], load(e + j), b[i], load(b + j));
        V weight = gradient * mask(r, c) * k.slope;
        // Equal rows pull nowhere, and a steep kernel would only magnify the rounding between the two products.
        if constexpr (kOwn != Kernel::linear) weight = entry > T{0} ? weight : V{};
        slope += weight * entry;
        store(out + at, number ? load(out + at) + weight : weight);
      }
    }
    space.slopes[(slot * terms + number) * 2 + side] += copies * sum_lanes<T>(slope);
  }
}

template <Kernel kX, Kernel kY, class T>
void weigh(const Workspace<T>& space, int side, Tile tile, const T* x, const T* y, T* out, Index slot, double copies) {
  // y has weights only where it has x's kernel, so the sides can swap.
  const auto run =
      space.call.options.statistic == Statistic::variance ? weigh_tile<kX, kY, true, T> : weigh_tile<kX, kY, false, T>;
  run(space, side, tile, side ? y : x, side ? x : y, out, slot, copies);
}

template <Kernel kX, Kernel kY, class T>
void overwrite_with_weights(Team team, const Workspace<T>& space) {
  team.each(space.parts, [&](Index part) {
    space.each_tile_of(team, part, [&](Tile tile, const T* x, const T* y) {
      const bool alone = space.call.options.terms == 1 && !wants_weights(space.call, 1);
      for (int side = 0; side < 2; ++side) {
        if (!wants_weights(space.call, side)) continue;
        T* out = alone ? space.sides[0].kept + Triangle::offset(tile) : space.scratch(team, 2 + side);
        weigh<kX, kY>(space, side, tile, x, y, out, part, tile.diagonal() ? 1 : 2);
      }
      for (int side = 0; side < 2 && !alone; ++side) {
        if (!space.gradients[side].data) continue;
        std::copy_n(space.scratch(team, 2 + side), tile.rows * kTile, space.sides[side].kept + Triangle::offset(tile));
      }
    });
  });
}

// Adds the sums along a tile's rows, or along its columns, to `totals`.
template <class T>
void add_tile_sums(const T* weights, Tile tile, bool by_column, T* totals) {
  constexpr int lanes = kLanes<T>;
  for (int first = 0; first < (by_column ? tile.columns : tile.rows); first += lanes) {
    Vector<T> sums[lanes] = {};
    if (by_column) {
      for (int r = 0; r < tile.rows; ++r) sums[r % 4 % lanes] += load(weights + r * kTile + first);
      for (int lane = 1; lane < lesser(4, lanes); ++lane) sums[0] += sums[lane];
    } else {
      for (int r = 0; r < lanes && first + r < tile.rows; ++r) {
        for (int c = 0; c < tile.columns; c += lanes) sums[r] += load(weights + (first + r) * kTile + c);
      }
      sum_each<T>(sums);
    }
    store(totals + first, load(totals + first) + sums[0]);
  }
}

template <Kernel kX, Kernel kY, class T>
void multiply_weights(Team team, const Workspace<T>& space, int side) {
  constexpr int lanes = kLanes<T>;
  const Side<T>& own = space.sides[side];
  const Matrix<T> out = space.gradients[side], centred = Matrix<T>::panels(space.centred_rows, space.slice.n);
  const Index n = space.slice.n, width = out.data ? own.width : 0, task_width = space.task_panels * kTile;
  if (space.keeps && !width) return;
  each_tile(team, n, width, [&](Tile tile) {
    for (Index i = tile.row; i < tile.row + tile.rows; ++i) {
      T* row = centred.at(i, tile.column);
      for (int c = 0; c < tile.columns; c += lanes) store(row + c, own.centred(i, tile.column + c));
    }
  });
  team.each(space.tiles.side() * greater<Index>(1, blocks_of(width, task_width)), [&](Index task) {
    const Index block = task % space.tiles.side(), row = block * kTile;
    const Index begin = task / space.tiles.side() * task_width, end = lesser(width, begin + task_width);
    const int rows = tile_extent(n, row);
    const auto product = [&](Index panel) { return space.scratch(team, kScratchTiles) + (panel - begin) * kTile; };
    T totals[kTile] = {};
    for (Index column = 0; column < n; column += kTile) {
      const bool mirrored = space.keeps && column < row;
      const Tile tile = mirrored ? space.tiles.at(column, row) : space.tiles.at(row, column);
      T* weights = space.keeps ? own.kept + Triangle::offset(tile) : space.scratch(team, 2);
      if (!space.keeps) {
        weigh<kX, kY>(space, side, tile, space.sides[0].tile(tile, space.scratch(team, 0)),
                      space.sides[1].tile(tile, space.scratch(team, 1)), weights, block, 1);
      }
      add_tile_sums(weights, tile, mirrored || tile.diagonal(), totals);
      for (Index panel = begin; panel < end; panel += kTile) {
        (mirrored ? multiply_tile<true, T>
                  : multiply_tile<false, T>)(product(panel), weights, centred.at(column, panel), rows,
                                             tile_extent(width, panel), tile_extent(n, column), column > 0, false);
      }
    }
    const T scale = static_cast<T>(4 * own.spread.prescale);
    for (int r = 0; r < rows; ++r) {
      for (Index panel = begin; panel < end; panel += kTile) {
        const T *x = centred.at(row + r, panel), *pulled = product(panel) + r * kTile;
        T* to = out.at(row + r, panel);
        for (int c = 0; c < tile_extent(width, panel); c += lanes) {
          store(to + c, (totals[r] * load(x + c) - load(pulled + c)) * scale, width - panel - c);
        }
      }
    }
  });
}

template <Kernel kX, Kernel kY, class T>
void compute_gradients(Team team, const Workspace<T>& space) {
  if (space.keeps) overwrite_with_weights<kX, kY>(team, space);
  for (int side = 0; side < 2; ++side) {
    if (wants_weights(space.call, side)) multiply_weights<kX, kY>(team, space, side);
  }
}

}  // namespace fk::FK_PATH
