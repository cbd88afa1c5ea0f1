// The last stage of `forms` and `products`: one term at a time, the stored tiles of M, times vectors.
#pragma once

#include "cuda/gradient.cuh"

namespace fk::FK_PATH {

// For the forms, tiles above the diagonal are doubled, and stand for their mirror images too.
template <Kernel kX, Kernel kY, class T>
FK_TILE_KERNEL(T)
write_entries(FK_ARGUMENT Workspace<T> space, Panel panel, int number) {
  const UpperTile tile(space.table, panel, block());
  const Term<T>& term = space.terms_of(tile)[number];
  const T *u = space.rows(tile, number).vector(kOffsetX), *v = space.rows(tile, number).vector(kOffsetY);
  const bool has_y = space.sides == 2 || space.call.labels;
  const T weight = space.call.options.statistic == Statistic::forms && tile.band != tile.column_band ? 2 : 1;
  const Fragment<T> x = entries_of(space, tile, panel, 0, tile.band, tile.column_band);
  const Fragment<T> y = entries_of(space, tile, panel, 1, tile.band, tile.column_band);
  Fragment<T> entries{};
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    const T k = term.self[0] * evaluate<kX>(term.radial[0], x(r, c)).value + (u[i] + u[j]);
    const T l = has_y ? term.self[1] * evaluate<kY>(term.radial[1], y(r, c)).value + (v[i] + v[j]) : T{1};
    entries(r, c) = i == j ? T{0} : weight * k * l;
  });
  store_tile(space.term_tiles + space.place(tile, panel, tile.band, tile.column_band) * kTileArea, entries);
}

// A Source of 64 of the vectors.
template <class T, class Element>
struct VectorLines : Lines<Element, false> {
  using Lines<Element, false>::Lines;
  FK_DEVICE T decode(Element raw) const { return widened(raw); }
};

template <class T>
struct FormParts {
  T of[kRowLanes][kTile];
};

// A block has one band, and 64 of the vectors.
template <class T, class Element>
FK_TILE_KERNEL(T)
multiply_vectors(FK_ARGUMENT Workspace<T> space, Panel panel, int number) {
  const Vectors& vectors = space.call.vectors;
  const PanelBand band(space.table, panel, blocks_of(vectors.count, kTile));
  const bool forms = space.call.options.statistic == Statistic::forms;
  if (forms && band.band >= panel.end_band) return;
  const Element* data = static_cast<const Element*>(vectors.data);
  const VectorLines<T, Element> lines(data, vectors.count, band.way * kTile, vectors.count);
  const T* tiles = space.term_tiles + space.place(band, panel, 0, 0) * kTileArea;
  const int own = static_cast<int>(band.band), bands = static_cast<int>(band.bands());
  const Index end = lesser(band.n, band.end_column * kTile);
  Fragment<T> product{};
  if (!forms)
    add_product(product, WeightLines<T, false>{tiles, own, bands}, lines, panel.first_row(), lesser(end, band.row()));
  if (band.row() < end) add_product(product, WeightLines<T, true>{tiles, own, bands}, lines, band.row(), end);

  T* out = static_cast<T*>(vectors.out);
  Quad<T> sums{};
  each_inside(band.row(), band.way * kTile, band.n, vectors.count, [&](int r, int c, Index i, Index k) {
    if (forms) sums.at[c] += widened(data[i * vectors.count + k]) * product(r, c);
    if (!forms) out[i * vectors.count + k] += product(r, c);
  });
  if (!forms) return;
  FormParts<T>& parts = shared<FormParts<T>>();
#pragma unroll
  for (int c = 0; c < kQuad; ++c) parts.of[thread() / kRowLanes][fragment_column() + c] = sums.at[c];
  __syncthreads();
  const Index k = band.way * kTile + thread();
  if (thread() >= kTile || k >= vectors.count) return;
  T form = 0;
  for (int part = 0; part < kRowLanes; ++part) form += parts.of[part][thread()];
  out[(band.band * space.call.options.terms + number) * vectors.count + k] = form;
}

template <Kernel kX, Kernel kY, class T>
void multiply_panel(const Runtime& runtime, const Workspace<T>& space, const Panel& panel) {
  auto multiply = multiply_vectors<T, T>;
  if constexpr (std::is_same_v<T, float>) {
    if (space.call.vectors.format == Format::bfloat16) multiply = multiply_vectors<T, BFloat16>;
  }
  const Index blocks = PanelBand::count(space.table, panel) * blocks_of(space.call.vectors.count, kTile);
  for (int number = 0; number < space.call.options.terms; ++number) {
    launch(runtime, write_entries<kX, kY, T>, panel.tiles, space, panel, number);
    launch(runtime, multiply, blocks, space, panel, number);
  }
}

}  // namespace fk::FK_PATH
