// Stage 5: ∂f/∂X = 4 (diag(W1) − W) X, by one deep product over the stored W, and the results.
#pragma once

#include "cuda/library.cuh"

namespace fk::FK_PATH {

// A Source of one band of W: its direct tiles, from the diagonal on, or else the mirror images of those above it.
template <class T, bool kDirect>
struct WeightLines {
  using Raw = T;
  static constexpr bool kAlongDepth = kDirect;
  const T* tiles;  // where the problem's tile number 0 is, or would be if it were stored
  int band, bands;

  FK_DEVICE Raw fetch(int line, Index k) const {
    const int other = static_cast<int>(k) / kTile, within = static_cast<int>(k) % kTile;
    const Index top = kDirect ? band : other, number = top * bands - triangle(top) + (kDirect ? other : band);
    return tiles[number * kTileArea + (kDirect ? line * kTile + within : within * kTile + line)];
  }
  FK_DEVICE T decode(Raw raw) const { return raw; }
};

template <class T>
FK_DEVICE void finish_problem(const Workspace<T>& space, const Slice& slice) {
  const Dependence& call = space.call;
  const WholeBlock group;
  write_results(group, call, slice.problem, space.terms_of(slice), space.slopes_of(slice), space.slots_of(slice));
  if (call.owner)
    group.each(slice.n, [&](Index i) { call.owner[slice.first_row + i] = space.first_problem + slice.problem; });
  if (call.median_pairs && thread() < 2) {
    const Count complement = thread() < space.sides ? space.state(slice.problem, thread()).search.pair_complement : 0;
    call.median_pairs[2 * slice.problem + thread()] = static_cast<Index>(~complement);
  }
}

// For calls with no gradient, whose last launch would otherwise do it.
template <class T>
FK_KERNEL finish_problems(FK_ARGUMENT Workspace<T> space) {
  finish_problem(space, space.table.slices[block()]);
}

// The panel's share of one tile of WX.
template <class T, class Element>
FK_DEVICE Fragment<T> pull_tile(const Workspace<T>& space, const Panel& panel, const PanelBand& band, int side,
                                const Input<T, Element>& x) {
  Fragment<T> pulled{};
  if (space.library[side]) {
    const Index width = space.operands[side].padded_width(), column = band.way * kTile + fragment_column();
    const T* corner = space.pulled + ((band.first_band + band.band) * kTile + fragment_row()) * width + column;
#pragma unroll
    for (int r = 0; r < kQuad; ++r) {
      if (column < width) pulled.rows[r] = *reinterpret_cast<const Quad<T>*>(corner + r * width);
    }
    return pulled;
  }
  const T* tiles = space.tiles[side] + space.place(band, panel, 0, 0) * kTileArea;
  const int own = static_cast<int>(band.band), bands = static_cast<int>(band.bands());
  const auto columns = centred_lines<false>(x, band.way * kTile);
  const Index end = lesser(band.n, band.end_column * kTile);
  add_product(pulled, WeightLines<T, false>{tiles, own, bands}, columns, panel.first_row(), lesser(end, band.row()));
  if (band.row() < end) add_product(pulled, WeightLines<T, true>{tiles, own, bands}, columns, band.row(), end);
  return pulled;
}

// The panel's share of W's sums, for this thread's rows.
template <class T>
FK_DEVICE Quad<T> sum_weights(const Workspace<T>& space, const Panel& panel, const PanelBand& band, int side) {
  Quad<T> totals{};
  for (Index other = panel.first_band + thread() % kRowLanes; other < band.end_column; other += kRowLanes) {
    const Index place = space.place(band, panel, lesser(band.band, other), greater(band.band, other));
    const T* sums = space.weight_sums[side] + (2 * place + (other < band.band)) * kTile + fragment_row();
#pragma unroll
    for (int r = 0; r < kQuad; ++r) totals.at[r] += sums[r];
  }
#pragma unroll
  for (int r = 0; r < kQuad; ++r) totals.at[r] = sum_lanes<kRowLanes>(totals.at[r]);
  return totals;
}

// What a launch does with the gradient. Kept tiles give it all at once. Otherwise each panel adds its share, and a last
// launch writes it out.
struct GradientStep {
  bool adds_share, follows_others, writes_out;
};

// A block has one tile of the gradient.
template <class T, class Element>
FK_DEVICE void step_gradient(const Workspace<T>& space, const Panel& panel, const PanelBand& band, int side,
                             GradientStep step, const Input<T, Element>& x) {
  Fragment<T> sums = step.adds_share ? pull_tile(space, panel, band, side, x) : Fragment<T>{};
  const bool shifts = kind_of(space.call.options.kernel).shifts;
  Quad<T> totals = step.adds_share && shifts ? sum_weights(space, panel, band, side) : Quad<T>{};
  if constexpr (std::is_same_v<T, double>) {
#pragma unroll
    for (int r = 0; r < kQuad; ++r) {
      const Index i = band.row() + fragment_row() + r;
      if (shifts || !step.writes_out || i >= band.n) continue;
      totals.at[r] = diagonal_weight(
          space.call, space.terms_of(band), [&](int term) { return space.rows(band, term); },
          space.norms[side] + band.first_row, space.norms[1 - side] + band.first_row, side, i);
    }
  }
  const T by_variance = step.writes_out ? static_cast<T>(space.state(band.problem, side).variance_factor) : T{0};
  T* unfinished = space.unfinished[side];
  const auto each_element = [&](auto body) {
    each_inside(band.row(), band.way * kTile, band.n, x.width,
                [&](int r, int c, Index i, Index k) { body(r, c, i, k, (band.first_row + i) * x.width + k); });
  };
  // All loads come before any store, which the compiler would have to assume changes them.
  each_element([&](int r, int c, Index i, Index k, Index at) {
    const T own = x.centred(i, k);
    sums(r, c) = (step.follows_others ? unfinished[at] : T{0}) + (totals.at[r] * own - sums(r, c));
    if (by_variance != 0) sums(r, c) += by_variance * (own - space.mean_of(band, side)[k] * x.prescale);
  });
  const T scale = all_finite(space.terms_of(band), space.call.options.terms) ? 4 * x.prescale : T{NAN};
  each_element([&](int r, int c, Index, Index, Index at) {
    if (!step.writes_out) {
      unfinished[at] = sums(r, c);
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      static_cast<BFloat16*>(space.call.gradient[side])[at] = nearest_bfloat16(sums(r, c) * scale);
    } else {
      static_cast<T*>(space.call.gradient[side])[at] = sums(r, c) * scale;
    }
  });
}

template <class T>
FK_TILE_KERNEL(T)
write_gradient(FK_ARGUMENT Workspace<T> space, Panel panel, int side, GradientStep step) {
  const PanelBand band(space.table, panel, blocks_of(space.call.width[side], kTile));
  space.with_input(band, side, [&](auto x) { step_gradient(space, panel, band, side, step, x); });
  const bool is_last_side = side == 1 || !space.call.gradient[1];
  if (step.writes_out && is_last_side && band.band == 0 && band.way == 0) finish_problem(space, band);
}

template <class T>
void step_gradients(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, GradientStep step) {
  for (int side = 0; side < 2; ++side) {
    if (!space.call.gradient[side]) continue;
    if (space.library[side] && step.adds_share) multiply_weights(runtime, space, panel, side);
    const Index blocks = PanelBand::count(space.table, panel) * blocks_of(space.call.width[side], kTile);
    launch(runtime, write_gradient<T>, blocks, space, panel, side, step);
  }
}

}  // namespace fk::FK_PATH
