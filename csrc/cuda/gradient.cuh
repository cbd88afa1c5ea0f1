// Stage 7: ∂f/∂X = 4 (diag(W1) − W) X.
#pragma once

#include <utility>

#include "cuda/cublas.cuh"
#include "cuda/statistics.cuh"
#include "cuda/weights.cuh"

namespace fk::FK_PATH {

// The library multiplies tiles that have no pairs too, so they must be zeros. This clears a block's 32 rows of them.
FK_DEVICE void clear_empty_weights(const Workspace<float>& space, Slab slab, int side) {
  constexpr int packs = kTile / kColumnPack;
  const int top = static_cast<int>(blockIdx.x) * kWarp, p = top / kTile, n = space.n();
  const Index stride = space.weight_stride();
  const auto clear_from = [&](Index place) {
    for (int at = thread(); at < space.side[side].weight_pieces * kWarp * packs; at += kThreads) {
      const Index matrix = Index{at / (kWarp * packs)} * space.problems + space.problem();
      Columns<Float16>{}.store(space.weights + matrix * space.weight_area() + place + at / packs % kWarp * stride +
                               at % packs * kColumnPack);
    }
  };
  if (space.keeps) {  // the products of rows past the last are never read
    for (Index column = round_up(n, kTile); top < n && column < stride; column += kTile)
      clear_from(top * stride + column);
    return;
  }
  for (int t = 0; slab.holds(p) && t < space.cover.reach; ++t) {
    const Tile tile = space.tile(slab, p, t);
    if (tile.is_empty()) clear_from(tile.place + top % kTile * stride);
  }
}

static FK_KERNEL fold_weights(FK_ARGUMENT Workspace<float> space, Slab slab, int side) {
  clear_empty_weights(space, slab, side);
  const double total = fold_parts<1>(space, slab, 0);
  double& sum = space.side[side].weight_sums[space.first_padded_row() + folded_row()];
  if (warp() == 0) sum = slab.first ? sum + total : total;
}

// Queues the slab's share of WX. A slab gives its own rows' share, and its transpose that of the rows in its window.
inline void multiply_weights(const Runtime& runtime, const Workspace<float>& space, Slab slab, int side) {
  const Side<float>& own = space.side[side];
  const Cover& cover = space.cover;
  const Index first = slab.first * kTile, stride = own.operand_stride();
  const Matrices<const Float16> weights{space.weights, space.weight_stride(), space.weight_area()};
  const Matrices<const Float16> x{own.operand + first * stride, stride, cover.repeated() * stride};
  const Matrices<float> pulled{own.pulled + first * own.width, own.width, space.library_pulled_rows() * own.width};
  const auto pull = [&](Matrices<const Float16> w, Index rows, Index depth) {
    const ProductShape shape{space.problems, rows, own.width, depth};
    // The small terms first: each low piece, times the other's high one.
    bool adds = !space.keeps;
    if (own.weight_pieces == 2)
      multiply(runtime, shape, w.moved(space.problems * space.weight_area()), x, pulled, std::exchange(adds, true));
    if (own.row_pieces == 2) multiply(runtime, shape, w, x.from_column(own.width), pulled, std::exchange(adds, true));
    multiply_in_chunks(runtime, shape, w, x, pulled, adds, own.weight_pieces == 2 ? kMostDepth : depth);
  };
  if (space.keeps) return pull(weights, cover.padded(), cover.padded());
  const Index rows = slab.count * kTile, columns = (slab.count + cover.reach - 1) * kTile;
  pull(weights, rows, columns);
  pull(weights.transposed(), columns, rows);
}

// A Source that starts so much deeper.
template <class Source>
struct Deeper : Source {
  Index start;

  FK_DEVICE typename Source::Raw fetch(int located, Index k) const { return Source::fetch(located, start + k); }
};

// Adds a tile of `own_operand`, or its mirror image, times the lines of `right`, for the patch's rows from `row` on.
template <class T, class Source, class Summand = Times>
FK_DEVICE void add_tile_product(Fragment<T>& sums, const Workspace<T>& space, const Tile& tile, bool mirrored, int row,
                                const Source& right, Summand term = {}) {
  const T* matrix = space.own_operand + tile.place;
  const Index window = space.cover.window();
  if (!mirrored) {
    add_product(sums, Lines<T, true>(matrix, window, row % kTile, tile.rows()), Deeper<Source>{right, tile.column}, 0,
                tile.columns(), term);
  } else if (!tile.is_diagonal()) {  // which has both halves
    add_product(sums, Lines<T, false>(matrix, window, row % kTile, tile.columns()), Deeper<Source>{right, tile.row}, 0,
                tile.rows(), term);
  }
}

// The exact tiles' part of one patch of the gradient, as Σ_j W_ij (x_i − x_j), in which near rows cancel nothing.
template <class T, class Element>
FK_DEVICE void pull_patch(const Workspace<T>& space, Slab slab, int side, const Input<T, Element>& x, int row,
                          Index column) {
  const bool shifts = kind_of(space.call.options.kernel).shifts;
  Fragment<T> own{}, sums{};
  if (shifts)
    each_inside(row, column, x.n, x.width, [&](int r, int c, Index i, Index k) { own(r, c) = x.scaled(x.at(i, k)); });
  const auto pull = [&](int r, int c, T weight, T other) { return weight * (own(r, c) - other); };
  each_tile_of_rows(space.cover, slab, space.problem(), static_cast<int>(x.n), row / kTile,
                    [&](const Tile& tile, bool mirrored) {
                      if (space.holds(side, tile) == Holds::exact)
                        add_tile_product(sums, space, tile, mirrored, row, scaled_lines<false>(x, column), pull);
                    });
  const bool adds = space.side[side].library || slab.first;
  const Index own_column = column + fragment_column();
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    const int i = row + fragment_row() + r;
    if (i >= x.n || own_column >= space.side[side].width) continue;
    T* to = space.pulled_row(side, i) + own_column;
    Quad<T> pulled = adds ? Quad<T>::from(to) : Quad<T>{};
#pragma unroll
    for (int c = 0; c < kQuad; ++c) pulled.at[c] -= sums(r, c) * kOperandScale;
    pulled.store(to);
  }
}

template <class T>
FK_LARGE_KERNEL(T)
pull_exact_tiles(FK_ARGUMENT Workspace<T> space, Slab slab, int side) {
  if (space.side[side].library && !space.state(side).has_exact_tiles) return;
  const int across = static_cast<int>(blocks_of(space.layer(side).width, kPatch));
#pragma unroll 1
  for (Index patch = block(); patch < blocks_of(space.n(), kPatch) * across; patch += gridDim.x) {
    space.with_input(side, [&](auto x) {
      pull_patch(space, slab, side, x, static_cast<int>(patch / across) * kPatch, patch % across * kPatch);
    });
  }
}

template <class T>
void pull_slab(const Runtime& runtime, const Workspace<T>& space, Slab slab, int side) {
  const Side<T>& own = space.side[side];
  Index tiles = Index{slab.count} * space.cover.reach,
        patches = space.cover.padded() / kPatch * blocks_of(own.width, kPatch);
  if constexpr (std::is_same_v<T, float>) {
    if (own.library) {
      if (!space.keeps && slab.first == 0) {
        clear(runtime, space.weights, space.weight_bytes());
        clear(runtime, own.pulled, space.library_pulled_rows() * own.width * sizeof(T));
      }
      write_library_weights(runtime, space, slab, side);
      launch(runtime, fold_weights, fold_grid(space), space, slab, side);
      multiply_weights(runtime, space, slab, side);
      tiles = space.few_blocks(tiles), patches = space.few_blocks(patches);
    }
  }
  const bool variance = space.call.options.statistic == Statistic::variance;
  launch(runtime, variance ? write_exact_weights<WithVariance<T>> : write_exact_weights<General<T>>,
         {tiles, 1, space.problems}, space, slab, side);
  launch(runtime, pull_exact_tiles<T>, {patches, 1, space.problems}, space, slab, side);
}

// A pack of row i of (diag(W1) − W) X, in the units of the operand and of the stored W.
template <class T>
FK_DEVICE Columns<T> gradient_pack(const Workspace<T>& space, int side, int i, Index k, const T* pulled, T weight_sum) {
  const Side<T>& own = space.side[side];
  Columns<T> sums = Columns<T>::from(pulled + k), x{};
  const auto add = [](Columns<T>& to, const auto& from) {
#pragma unroll
    for (int c = 0; c < kColumnPack; ++c) to.at[c] += widened(from.at[c]);
  };
  if (own.library) {
    const Float16* operand =
        own.operand + (Index{space.problem()} * space.cover.repeated() + i) * own.operand_stride() + k;
    add(x, Columns<Float16>::from(operand));
    if (own.row_pieces == 2) add(x, Columns<Float16>::from(operand + own.width));
#pragma unroll 1
    for (int ahead = space.cover.padded(); i + ahead < space.library_pulled_rows(); ahead += space.cover.padded()) {
      add(sums, Columns<T>::from(pulled + ahead * own.width + k));
    }
  } else if (!kind_of(space.call.options.kernel).shifts) {
    if constexpr (std::is_same_v<T, double>) {
      x = space.with_input(side, [&](auto input) { return input.template columns<false>(i, k); });
    }
  }
#pragma unroll
  for (int c = 0; c < kColumnPack; ++c) sums.at[c] = weight_sum * x.at[c] - sums.at[c];
  return sums;
}

// A team for each row. One that is not kept gets zeros.
template <class T, class Element>
FK_KERNEL finish_gradient(FK_ARGUMENT Workspace<T> space, int side) {
  const Dependence& call = space.call;
  const RowTeam team(call.width[side]);
  const int i = team.row;
  if (i >= space.slice().room) return;
  const Layer layer = space.layer(side);
  const Index width = layer.width;
  Element* out = static_cast<Element*>(layer.output) + place_of(space.places(), i) * width;
  if (i >= space.n()) {
    return team.each_pack(width, has_whole_packs(out, width), [&](Index k, auto whole) {
      store_columns<decltype(whole)::value>(out + k, Columns<T>{}, width - k);
    });
  }
  T weight_sum =
      space.side[side].library ? static_cast<T>(space.side[side].weight_sums[space.first_padded_row() + i]) : T{0};
  if constexpr (std::is_same_v<T, double>) {
    if (!kind_of(call.options.kernel).shifts) {
      weight_sum = kOperandScale * diagonal_weight(
                                       call, &space.term(0), [&](int term) { return space.rows(term); },
                                       space.norms(side), space.norms(1 - side), side, i);
    }
  }
  // Two factors, since their product may be out of range.
  const T unscale = 4 / kOperandScale / space.state(side).weight_scale;
  const T prescale = all_finite(&space.term(0), call.options.terms) ? space.state(side).prescale : T{NAN};
  const T* pulled = space.pulled_row(side, i);
  team.each_pack(width, has_whole_packs(out, width), [&](Index k, auto whole) {
    Columns<T> gradient = gradient_pack(space, side, i, k, pulled, weight_sum);
#pragma unroll
    for (T& value : gradient.at) value = value * unscale * prescale;
    store_columns<decltype(whole)::value>(out + k, gradient, width - k);
  });
}

template <class T>
void write_gradient(const Runtime& runtime, const Workspace<T>& space, int side) {
  auto finish = finish_gradient<T, T>;
  if constexpr (std::is_same_v<T, float>) {
    if (space.call.format[side] == Format::bfloat16) finish = finish_gradient<T, BFloat16>;
  }
  launch(runtime, finish, {RowTeam::blocks(space.cover.padded(), space.call.width[side]), 1, space.problems}, space,
         side);
}

}  // namespace fk::FK_PATH
