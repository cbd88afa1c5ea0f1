// Stage 5: ∂f/∂X = 4 (diag(W1) − W) X.
#pragma once

#include "cpu/weights.h"

namespace fk::FK_PATH {

// The product WX of one side, a tile at a time.
template <class T>
class Puller {
 public:
  const bool splits;

  Puller(const Workspace<T>& space, int side) : splits(may_split(space, side)), own_(space.sides[side]) {}

  // One tile of the centred X, in the form that `pull` takes.
  void write_operand(Index row, Index panel, T* out) const {
    if constexpr (kHasMatrixUnit<T>) {
      if (splits) {
        alignas(kVectorBytes) T centred[kTileArea];
        own_.rows.write_centred(row, panel, centred);
        const Unsplit tile{centred, kTile, tile_extent(own_.rows.n, row), tile_extent(own_.rows.width, panel)};
        split_right(reinterpret_cast<Block*>(out), tile, own_.pieces());
        return;
      }
    }
    own_.rows.write_centred(row, panel, out);
  }

  // Sets or adds W·operand for a tile of W or, if `mirrored`, for its mirror image.
  void pull(Tile tile, bool mirrored, const T* weights, T* operand, int columns, T* out, bool add) const {
    const int rows = mirrored ? tile.columns : tile.rows, depth = mirrored ? tile.rows : tile.columns;
    if constexpr (kHasMatrixUnit<T>) {
      if (splits) {
        const Split right{reinterpret_cast<Block*>(operand), depth, own_.pieces()};
        return multiply_by_split(out, weights, mirrored, right, rows, columns, add);
      }
    }
    if (mirrored || tile.diagonal()) return multiply_tile<true>(out, weights, operand, rows, columns, depth, add);
    multiply_tile<false>(out, weights, operand, rows, columns, depth, add);
  }

 private:
  const Side<T>& own_;

  // The terms of diag(W1) X − WX cancel between close rows, and throughout where the kernel is linear or so wide that
  // it nearly is. Sixteen bits then serve only a bfloat16 gradient.
  static bool may_split(const Workspace<T>& space, int side) {
    const Side<T>& own = space.sides[side];
    if (!own.splits || own.has_close_rows()) return false;
    if (own.rows.matrix.format == Format::bfloat16) return true;
    return kind_of(own.kernel).has_bandwidth &&
           std::all_of(space.terms, space.terms + space.call.options.terms,
                       [&](const Term<T>& term) { return term.radial[side].gain <= 0x1p10; });
  }
};

// With s ∝ V = Σ ‖x_i − mean‖², the gradient gains ∂f/∂log s · 2 (x_i − mean) / V. This is the factor of x_i − mean
// within the brackets of 4 (diag(W1) − W) X. `moment` is Σ W∘D, and the others are of the centred rows.
inline double variance_factor(double moment, Index n, double mean_norm, double squared_mean) {
  return mean_norm > squared_mean ? -moment / (2 * n * (mean_norm - squared_mean)) : 0;
}

// The side's `variance_factor`, or 0 if it has none. It needs all of W, and leaves the rows' mean in the workspace.
template <class T>
T find_variance_factor(Team team, const Workspace<T>& space, int side) {
  if (!follows_variance(space.call, side)) return 0;
  const Side<T>& own = space.sides[side];
  team.each(blocks_of(own.rows.width, kTile),
            [&](Index panel) { own.rows.write_mean(panel * kTile, space.mean + panel * kTile); });
  double moment = 0, squared_mean = 0;
  for (Index at = 0; at < space.slots * space.call.options.terms; ++at) moment += space.slopes[2 * at + side];
  for (Index panel = 0; panel < own.rows.width; panel += kTile) {
    Vector<T> squares{};
    for (const T* at = space.mean + panel; at < space.mean + panel + kTile; at += kLanes<T>)
      squares += load(at) * load(at);
    squared_mean += sum_lanes<T>(squares);
  }
  return static_cast<T>(variance_factor(moment, space.slice.n, own.spread.mean_norm, squared_mean));
}

// One tile of the gradient, from the same tiles of the centred X and of WX.
template <class T>
void write_gradient(const Workspace<T>& space, int side, Tile tile, const T* centred, const T* pulled, T by_variance) {
  const T scale = 4 * space.sides[side].rows.prescale;
  space.gradients[side].template visit<true>([&](auto out) {
    for (int r = 0; r < tile.rows; ++r) {
      double sum = 0;
      for (Index part = 0; part < (space.keeps ? space.parts : 1); ++part) {
        sum += space.weight_sums(side, part)[tile.row + r];
      }
      const T total = kind_of(space.call.options.kernel).shifts
                          ? static_cast<T>(sum)
                          : diagonal_weight(
                                space.call, space.terms, [&](int term) { return space.rows(term); },
                                space.sides[side].norms, space.sides[1 - side].norms, side, tile.row + r);
      auto* to = out.at(place_of(space.slice.places, tile.row + r), tile.column);
      for (int c = 0; c < tile.columns; c += kLanes<T>) {
        const Vector<T> own = load(centred + r * kTile + c);
        Vector<T> gradient = total * own - load(pulled + r * kTile + c);
        if (by_variance != 0) gradient += by_variance * (own - load(space.mean + tile.column + c));
        store(to + c, gradient * scale, tile.columns - c);
      }
    }
  });
}

// W is kept. A thread packs one panel of X, and uses it for as many tiles of the gradient as it gets in that panel.
template <class T>
void multiply_kept_weights(Team team, const Workspace<T>& space, int side) {
  const Side<T>& own = space.sides[side];
  const Puller<T> puller(space, side);
  const Index n = space.slice.n;
  T *operands = space.operand_panel(team), *pulled = space.scratch(team, 0);
  const T by_variance = find_variance_factor(team, space, side);
  Index packed_panel = -1;
  each_tile(team, n, own.rows.width, [&](Tile out) {
    for (Index row = 0; row < n && out.column != packed_panel; row += kTile) {
      puller.write_operand(row, out.column, operands + row * kTile);
    }
    packed_panel = out.column;
    for (Index column = 0; column < n; column += kTile) {
      const Tile tile = space.tiles.at(lesser(out.row, column), greater(out.row, column));
      puller.pull(tile, column < out.row, own.kept + Triangle::offset(tile), operands + column * kTile, out.columns,
                  pulled, column > 0);
    }
    T* centred = puller.splits ? space.scratch(team, 1) : operands + out.row * kTile;
    if (puller.splits) own.rows.write_centred(out.row, out.column, centred);
    write_gradient(space, side, out, centred, pulled, by_variance);
  });
}

// W is recomputed, each tile once, and adds to the rows of both its bands.
template <class T>
void multiply_recomputed_weights(Team team, const Workspace<T>& space, int side) {
  const Side<T>& own = space.sides[side];
  const Index n = space.slice.n, width = space.gradients[side].data ? own.rows.width : 0;
  const Puller<T> puller(space, side);
  const auto pulled = Matrix<T>::panels(space.product_rows, n);
  const auto add_tile = [&](Tile tile, Index slot) {
    T *weights = space.scratch(team, side), *operand = space.scratch(team, 2);
    WeightTarget<T> targets[2] = {};
    targets[side] = {weights, space.weight_sums(side, 0)};
    weigh_tile(space, tile, space.sides[0].tile(tile, space.scratch(team, 0)),
               space.sides[1].tile(tile, space.scratch(team, 1)), targets, slot);
    for (Index panel = 0; panel < width; panel += kTile) {
      puller.write_operand(tile.column, panel, operand);
      puller.pull(tile, false, weights, operand, tile_extent(width, panel), pulled.at(tile.row, panel), true);
      if (tile.diagonal()) continue;
      puller.write_operand(tile.row, panel, operand);
      puller.pull(tile, true, weights, operand, tile_extent(width, panel), pulled.at(tile.column, panel), true);
    }
  };

  team.once([&] { std::fill_n(space.weight_sums(side, 0), space.stride, 0.0); });
  each_tile(team, n, width, [&](Tile tile) {
    std::fill_n(pulled.at(tile.row, tile.column), round_up(tile.rows, kPadding) * kTile, T{0});
  });
  each_tile_apart(team, space.tiles, add_tile);
  const T by_variance = find_variance_factor(team, space, side);
  each_tile(team, n, width, [&](Tile tile) {
    own.rows.write_centred(tile.row, tile.column, space.scratch(team, 0));
    write_gradient(space, side, tile, space.scratch(team, 0), pulled.at(tile.row, tile.column), by_variance);
  });
}

template <class T>
void clear_unkept_rows(Team team, const Workspace<T>& space) {
  const Slice& slice = space.slice;
  if (slice.n == slice.room) return;
  team.each(slice.room - slice.n, [&](Index number) {
    for (const Layer& layer : slice.layers) {
      const Index bytes = layer.width * bytes_of(gradient_format(layer.format));
      if (layer.output)
        std::fill_n(static_cast<char*>(layer.output) + place_of(slice.places, slice.n + number) * bytes, bytes, 0);
    }
  });
}

template <class T>
void compute_gradients(Team team, const Workspace<T>& space) {
  if (space.keeps) overwrite_with_weights(team, space);
  for (int side = 0; side < 2; ++side) {
    if (space.keeps && space.gradients[side].data) multiply_kept_weights(team, space, side);
    if (!space.keeps && wants_weights(space.call, side)) multiply_recomputed_weights(team, space, side);
  }
}

}  // namespace fk::FK_PATH
