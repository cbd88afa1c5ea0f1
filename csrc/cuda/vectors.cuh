// The last stage of `forms` and `products`: one term at a time, the tiles of M, times vectors, by our own product.
#pragma once

#include "cuda/gradient.cuh"

namespace fk::FK_PATH {

template <int kRun>
FK_DEVICE void store_pieces(const Workspace<float>& space, const Tile& tile, int first,
                            const Fragment<float, kRun>& run) {
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    Quad<Float16> high, low;
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      const Pieces pieces(run(r, c));
      high.at[c] = pieces.high, low.at[c] = pieces.low;
    }
    Float16* to = space.entry_pieces() + tile.place + Index{first + r} * space.cover.window() + lane_column();
    high.store(to), low.store(to + space.cover.area());
  }
}

// For the forms, tiles off the diagonal are doubled, and stand for their mirror images too. With kInPieces, they go
// to the library, which multiplies a twin tile too.
template <bool kInPieces, class T>
FK_LARGE_KERNEL(T)
write_entries(FK_ARGUMENT Workspace<T> space, Slab slab, int number) {
  constexpr int kRun = General<T>::kRun;
  const Tile tile = space.tile_in_grid(slab);
  if (!kInPieces && tile.is_empty()) return;
  const Term<T> term = space.term(number);
  const bool has_y = space.sides == 2 || space.call.labels;
  const bool is_doubled = space.call.options.statistic == Statistic::forms && !tile.is_diagonal();
  const T weight = (is_doubled ? 2 : 1) * (kInPieces ? space.entry_scale(number) : 1);
  const BothSides<General<T>> sides(space, tile, 0);
  const TileLines<T> u = staged_lines<2>(space.rows(number).vector(kOffsetX), tile);
  const TileLines<T> v = staged_lines<3>(space.rows(number).vector(kOffsetY), tile);
  __syncthreads();
  const Mask mask(tile, true);
  each_run<kRun>(0, tile.rows(), [&](int first) {
    Fragment<T, kRun> entries;
    const auto write = [&](int r, int c, KernelValue<T> k, T l) {
      const T centred_x = term.self[0] * k.value + (u.row(first, r) + u.column(c));
      const T centred_y = has_y ? term.self[1] * l + (v.row(first, r) + v.column(c)) : T{1};
      entries(r, c) = mask.has(first + r, c) ? weight * centred_x * centred_y : T{0};
    };
    each_kernel_pair<General<T>>(space, 0, term.radial[0], term.radial[1], sides.run(first), write);
    if constexpr (kInPieces)
      store_pieces(space, tile, first, entries);
    else
      store_run(space, tile, first, entries);
  });
}

// A Source of 64 of the vectors.
template <class T, class Element>
struct VectorLines : Lines<Element, false> {
  using Lines<Element, false>::Lines;
  FK_DEVICE T decode(Element raw) const { return widened(raw); }
};

template <class T>
struct FormParts {
  T of[kRowLanes][kPatch];
};

// A block has one patch of the product: 64 rows, and 64 of the vectors.
template <class T, class Element>
FK_LARGE_KERNEL(T)
multiply_vectors(FK_ARGUMENT Workspace<T> space, Slab slab, int number) {
  const Vectors& vectors = space.call.vectors;
  const Index across = blocks_of(vectors.count, kPatch), strip = block() / across, column = block() % across * kPatch;
  const int row = static_cast<int>(strip) * kPatch, n = space.n();
  const bool forms = space.call.options.statistic == Statistic::forms;
  if (forms && !slab.holds(row / kTile)) return;
  const Element* data = static_cast<const Element*>(vectors.data);
  const VectorLines<T, Element> lines(data, vectors.count, column, vectors.count);
  Fragment<T> product{};
  each_tile_of_rows(space.cover, slab, 0, n, row / kTile, [&](const Tile& tile, bool mirrored) {
    if (!(forms && mirrored)) add_tile_product(product, space, tile, mirrored, row, lines);
  });

  T* out = static_cast<T*>(vectors.out);
  Quad<T> sums{};
  each_inside(row, column, n, vectors.count, [&](int r, int c, Index i, Index k) {
    if (forms) sums.at[c] += widened(data[i * vectors.count + k]) * product(r, c);
    if (!forms) out[i * vectors.count + k] += product(r, c);
  });
  if (!forms) return;
  FormParts<T>& parts = shared<FormParts<T>>();
#pragma unroll
  for (int c = 0; c < kQuad; ++c) parts.of[thread() / kRowLanes][fragment_column() + c] = sums.at[c];
  __syncthreads();
  const Index k = column + thread();
  if (thread() >= kPatch || k >= vectors.count) return;
  T form = 0;
  for (int part = 0; part < kRowLanes; ++part) form += parts.of[part][thread()];
  out[(strip * space.call.options.terms + number) * vectors.count + k] = form;
}

template <class T>
void multiply_slab(const Runtime& runtime, const Workspace<T>& space, Slab slab) {
  auto multiply = multiply_vectors<T, T>;
  if constexpr (std::is_same_v<T, float>) {
    if (space.call.vectors.format == Format::bfloat16) multiply = multiply_vectors<T, BFloat16>;
  }
  const Index blocks = space.table.total.first_strip * blocks_of(space.call.vectors.count, kPatch);
  for (int number = 0; number < space.call.options.terms; ++number) {
    launch(runtime, write_entries<false, T>, space.tile_grid(slab), space, slab, number);
    launch(runtime, multiply, blocks, space, slab, number);
  }
}

}  // namespace fk::FK_PATH
