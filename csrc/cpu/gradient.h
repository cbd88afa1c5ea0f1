// Stage 5: ∂f/∂X = 4 (diag(W1) − W) X.
#pragma once

#include "cpu/weights.h"

namespace fk::FK_PATH {

// One tile of X, as the product's operand.
template <class T>
void write_operand(const Side<T>& side, Index row, Index panel, T* out) {
  side.rows.write_centred(row, panel, out);
  if constexpr (kHasPairs<T>) {
    if (side.paired) pair_rows(out, tile_extent(side.rows.n, row), tile_extent(side.rows.width, panel), out);
  }
}

// Sets or adds W·operand for a settled tile of W or, if `mirrored`, for its mirror image.
template <class T>
void pull(const Side<T>& side, Tile tile, bool mirrored, const T* weights, const T* operand, Index panel, T* out,
          bool add) {
  const int rows = mirrored ? tile.columns : tile.rows, depth = mirrored ? tile.rows : tile.columns;
  const int columns = tile_extent(side.rows.width, panel);
  if (side.paired) {
    const T* transposed = weights + (mirrored ? 0 : kPairedMirror);
    multiply_tile<true, kHasPairs<T>>(out, transposed, operand, rows, columns, blocks_of(depth, 2), add);
  } else if (mirrored || tile.diagonal()) {
    multiply_tile<true>(out, weights, operand, rows, columns, depth, add);
  } else {
    multiply_tile<false>(out, weights, operand, rows, columns, depth, add);
  }
}

// One tile of the gradient, from the same tiles of the centred X and of WX.
template <class T>
void write_gradient(const Workspace<T>& space, int side, Tile tile, const T* centred, const T* pulled) {
  const T scale = 4 * space.sides[side].rows.prescale;
  space.gradients[side].template visit<true>([&](auto out) {
    for (int r = 0; r < tile.rows; ++r) {
      double sum = 0;
      for (Index part = 0; part < (space.keeps ? space.parts : 1); ++part) {
        sum += space.weight_sums(side, part)[tile.row + r];
      }
      const T total = static_cast<T>(sum);
      auto* to = out.at(tile.row + r, tile.column);
      for (int c = 0; c < tile.columns; c += kLanes<T>) {
        store(to + c, (total * load(centred + r * kTile + c) - load(pulled + r * kTile + c)) * scale, tile.columns - c);
      }
    }
  });
}

// W is kept. A thread packs one panel of X, and uses it for as many tiles of the gradient as it gets in that panel.
template <class T>
void multiply_kept_weights(Team team, const Workspace<T>& space, int side) {
  const Side<T>& own = space.sides[side];
  const Index n = space.slice.n;
  T *operands = space.operand_panel(team), *pulled = space.scratch(team, 0), *centred = space.scratch(team, 1);
  Index packed_panel = -1;
  each_tile(team, n, own.rows.width, [&](Tile out) {
    for (Index row = 0; row < n && out.column != packed_panel; row += kTile) {
      write_operand(own, row, out.column, operands + row * kTile);
    }
    packed_panel = out.column;
    for (Index column = 0; column < n; column += kTile) {
      const Tile tile = space.tiles.at(lesser(out.row, column), greater(out.row, column));
      pull(own, tile, column < out.row, own.kept + Triangle::offset(tile), operands + column * kTile, out.column,
           pulled, column > 0);
    }
    if (own.paired) own.rows.write_centred(out.row, out.column, centred);
    write_gradient(space, side, out, own.paired ? centred : operands + out.row * kTile, pulled);
  });
}

// W is recomputed, each tile once, and adds to the rows of both its bands. Bands form groups, and in round r the
// groups a and b meet if a + b ≡ r. No two tasks of a round share a row, so sums need no atomics and have one order.
template <Kernel kX, Kernel kY, class T>
void multiply_recomputed_weights(Team team, const Workspace<T>& space, int side) {
  const Side<T>& own = space.sides[side];
  const Index n = space.slice.n, width = space.gradients[side].data ? own.rows.width : 0;
  const auto pulled = Matrix<T>::panels(space.product_rows, n);
  const auto add_tile = [&](Tile tile, Index slot) {
    T *weights = space.scratch(team, 2), *operand = space.scratch(team, 3);
    weigh<kX, kY>(space, side, tile, space.sides[0].tile(tile, space.scratch(team, 0)),
                  space.sides[1].tile(tile, space.scratch(team, 1)), weights, slot);
    settle_weights(own, tile, weights, weights, space.weight_sums(side, 0));
    for (Index panel = 0; panel < width; panel += kTile) {
      write_operand(own, tile.column, panel, operand);
      pull(own, tile, false, weights, operand, panel, pulled.at(tile.row, panel), true);
      if (tile.diagonal()) continue;
      write_operand(own, tile.row, panel, operand);
      pull(own, tile, true, weights, operand, panel, pulled.at(tile.column, panel), true);
    }
  };

  team.once([&] { std::fill_n(space.weight_sums(side, 0), space.stride, 0.0); });
  each_tile(team, n, width, [&](Tile tile) {
    std::fill_n(pulled.at(tile.row, tile.column), round_up(tile.rows, kPadding) * kTile, T{0});
  });
  // Larger groups reuse more of the cache, and smaller ones give every thread several tasks in a round.
  const Index group_rows = kTile * std::clamp<Index>(space.tiles.side() / (16 * team.size), 1, 4);
  const Index groups = blocks_of(n, group_rows);
  for (Index round = 0; round < groups; ++round) {
    team.each(groups, [&](Index a) {
      const Index b = (round + groups - a) % groups;
      for (Index column = b * group_rows; a <= b && column < lesser(n, (b + 1) * group_rows); column += kTile) {
        for (Index row = a * group_rows; row <= column && row < (a + 1) * group_rows; row += kTile) {
          add_tile(space.tiles.at(row, column), a);
        }
      }
    });
  }
  each_tile(team, n, width, [&](Tile tile) {
    own.rows.write_centred(tile.row, tile.column, space.scratch(team, 0));
    write_gradient(space, side, tile, space.scratch(team, 0), pulled.at(tile.row, tile.column));
  });
}

template <Kernel kX, Kernel kY, class T>
void compute_gradients(Team team, const Workspace<T>& space) {
  if (space.keeps) overwrite_with_weights<kX, kY>(team, space);
  for (int side = 0; side < 2; ++side) {
    if (space.keeps && space.gradients[side].data) multiply_kept_weights(team, space, side);
    if (!space.keeps && wants_weights(space.call, side)) multiply_recomputed_weights<kX, kY>(team, space, side);
  }
}

}  // namespace fk::FK_PATH
