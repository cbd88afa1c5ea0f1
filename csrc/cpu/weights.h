// Stage 4: tiles of W = ∂f/∂D, summed over the scales, and W's row sums.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

// One side's tile of W. Adds each term's Σ W∘D, for the tile and its mirror image, to the slot's slopes.
template <Kernel kOwn, Kernel kOther, bool kVariance, class T>
__attribute__((noinline)) void weigh_tile(const Workspace<T>& space, int side, Tile tile, const T* own, const T* other,
                                          T* out, Index slot) {
  using V = Vector<T>;
  const int terms = space.call.options.terms;
  const T m = static_cast<T>(space.slice.n - 2);
  for (int number = 0; number < terms; ++number) {
    const Term<T>& term = space.terms[number];
    const Radial<T> own_radial = term.radial[side], other_radial = term.radial[1 - side];
    const T cross = term.cross, self = term.self[side];
    const TermRows<T> rows = space.rows(number);
    const T *u = rows.vector(kOffsetX + side), *e = rows.vector(kInfluence), *b = rows.vector(kRowY - side);
    V slope{};
    with_mask<T>(tile, false, [&](const auto& mask) {
      for (int r = 0; r < tile.rows; ++r) {
        for (int c = 0; c < tile.columns; c += kLanes<T>) {
          const Index i = tile.row + r, j = tile.column + c, at = r * kTile + c;
          const V entry = load(own + at), l = evaluate<kOther>(other_radial, load(other + at)).value;
          const auto k = evaluate<kOwn>(own_radial, entry);
          V gradient = entry_gradient(cross, self, k.value, l, u[i], load(u + j));
          if constexpr (kVariance) gradient += variance_gradient(m, l, e[i], load(e + j), b[i], load(b + j));
          V weight = mask(r, c, gradient) * k.slope;
          // Equal rows pull nowhere, and a steep kernel would only magnify the rounding between the two products.
          if constexpr (kOwn != Kernel::linear) weight = entry > T{0} ? weight : V{};
          slope += weight * entry;
          store(out + at, number ? load(out + at) + weight : weight);
        }
      }
    });
    space.slopes[(slot * terms + number) * 2 + side] += (tile.diagonal() ? 1.0 : 2.0) * sum_lanes<T>(slope);
  }
}

template <Kernel kX, Kernel kY, class T>
void weigh(const Workspace<T>& space, int side, Tile tile, const T* x, const T* y, T* out, Index slot) {
  // y has weights only where it has x's kernel, so the sides can swap.
  const auto run =
      space.call.options.statistic == Statistic::variance ? weigh_tile<kX, kY, true, T> : weigh_tile<kX, kY, false, T>;
  run(space, side, tile, side ? y : x, side ? x : y, out, slot);
}

// Adds a tile and its mirror image to W's row sums.
template <class T>
void add_row_sums(const T* weights, Tile tile, double* totals) {
  constexpr int lanes = kLanes<T>;
  Vector<T> columns[kTile / lanes] = {};
  for (int first = 0; first < tile.rows; first += lanes) {
    Vector<T> rows[lanes] = {};
    for (int c = 0; c < tile.columns; c += lanes) {
      Vector<T> column{};
#pragma GCC unroll 16
      for (int r = 0; r < lanes; ++r) {
        const Vector<T> weight = first + r < tile.rows ? load(weights + (first + r) * kTile + c) : Vector<T>{};
        rows[r] += weight, column += weight;
      }
      columns[c / lanes] += column;
    }
    if (!tile.diagonal()) add_lanes<T>(totals + tile.row + first, sum_each<T>(rows));
  }
  for (int c = 0; c < tile.columns; c += lanes) add_lanes<T>(totals + tile.column + c, columns[c / lanes]);
}

// Row k of `to` gets rows 2k and 2k + 1 of `from`, as pairs. The two may be the same tile.
inline void pair_rows(const float* from, int rows, int columns, float* to) {
  for (int r = 0; r < rows; r += 2) {
    for (int c = 0; c < columns; c += kLanes<float>) {
      const Floats second = r + 1 < rows ? load(from + (r + 1) * kTile + c) : Floats{};
      store(to + r / 2 * kTile + c, make_pairs(load(from + r * kTile + c), second));
    }
  }
}

constexpr int kPairedMirror = kTileArea / 2;  // a paired tile holds W, and from here on Wᵀ

// Takes a tile's row sums, and leaves it in `to` as the gradient's product wants it. For pairs, W is rounded first:
// with sums of the same rounded W, the rows' mean still cancels.
template <class T>
void settle_weights(const Side<T>& side, Tile tile, T* weights, T* to, double* totals) {
  if constexpr (kHasPairs<T>) {
    if (side.paired) {
      for (int r = 0; r < tile.rows; ++r) {
        for (int at = r * kTile; at < r * kTile + tile.columns; at += kLanes<T>) {
          store(weights + at, rounded_to(kBFloat16Digits, load(weights + at)));
        }
      }
      add_row_sums(weights, tile, totals);
      alignas(kVectorBytes) T mirror[kTileArea];
      transpose_tile(Matrix<T>::panels(mirror, kTile), weights, {0, 0, kTile, tile.columns});
      pair_rows(weights, tile.rows, tile.columns, to);
      pair_rows(mirror, tile.columns, tile.rows, to + kPairedMirror);
      return;
    }
  }
  add_row_sums(weights, tile, totals);
  if (to != weights) std::copy_n(weights, tile.rows * kTile, to);
}

template <Kernel kX, Kernel kY, class T>
void overwrite_with_weights(Team team, const Workspace<T>& space) {
  const bool in_place = space.call.options.terms == 1 && !wants_weights(space.call, 1);
  team.each(space.parts, [&](Index part) {
    for (int side = 0; side < 2; ++side) std::fill_n(space.weight_sums(side, part), space.stride, 0.0);
    space.each_tile_of(team, part, [&](Tile tile, const T* x, const T* y) {
      const auto kept = [&](int side) { return space.sides[side].kept + Triangle::offset(tile); };
      T* const weights[] = {in_place ? kept(0) : space.scratch(team, 2), space.scratch(team, 3)};
      for (int side = 0; side < 2; ++side) {
        if (wants_weights(space.call, side)) weigh<kX, kY>(space, side, tile, x, y, weights[side], part);
      }
      for (int side = 0; side < 2; ++side) {
        if (!space.gradients[side].data) continue;
        settle_weights(space.sides[side], tile, weights[side], kept(side), space.weight_sums(side, part));
      }
    });
  });
}

}  // namespace fk::FK_PATH
