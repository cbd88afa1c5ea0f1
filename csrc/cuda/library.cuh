// The large products, as the caller's library is asked for them: cuBLAS, through torch.
// All of a group's problems have the same size here, and each call multiplies them all.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// Queues a panel's Gram product, into one strip for each problem and each chunk of the columns.
template <class T>
void multiply_gram(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, int side) {
  const Operands<T>& x = space.operands[side];
  const Format format = x.gram_split ? Format::bfloat16 : kFormatOf<T>;
  const Index stride = (x.gram_split ? 4 : 1) * x.chunk_width, depth = (x.gram_split ? 3 : 1) * x.chunk_width;
  const auto rows_from = [&](Index column) {
    return Strided{advanced(x.for_gram, format, panel.first_row() * stride + column),
                   space.table.most_bands * kTile * stride, stride, 1};
  };
  runtime.multiply({format,
                    space.table.total.problem * x.chunks,
                    (panel.end_band - panel.first_band) * kTile,
                    space.strip_width(panel),
                    depth,
                    rows_from(0),
                    rows_from(stride - depth).transposed(),
                    {space.strip, space.strip_elements(panel), space.strip_width(panel), 1}});
}

// Part of W, in bands.
struct Rectangle {
  Index first_band, bands, first_column_band, column_bands;
};

// Lays a rectangle of W out as the left operand of WX.
template <class T>
FK_KERNEL write_strip(FK_ARGUMENT Workspace<T> space, Panel stored, Rectangle part, int side) {
  const Index strip_band = block() / part.column_bands, column_band = block() % part.column_bands;
  const Slice slice = space.table.slices[strip_band / part.bands];
  const Fragment<T> weights = entries_of(space, slice, stored, side, part.first_band + strip_band % part.bands,
                                         part.first_column_band + column_band);
  const Index copies = space.operands[side].gradient_split ? 3 : 1, width = copies * part.column_bands * kTile;
  const Index corner = (strip_band * kTile + fragment_row()) * width + copies * column_band * kTile + fragment_column();
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    if constexpr (std::is_same_v<T, float>) {
      if (copies == 3) {
        struct alignas(8) Halves {
          BFloat16 at[kQuad];
        } pieces[3];
#pragma unroll
        for (int c = 0; c < kQuad; ++c) {
          BFloat16 left[3];
          Pieces(weights(r, c)).store_left(left, 1);
          for (int copy = 0; copy < 3; ++copy) pieces[copy].at[c] = left[copy];
        }
        BFloat16* to = reinterpret_cast<BFloat16*>(space.strip) + corner + r * width;
        for (int copy = 0; copy < 3; ++copy) *reinterpret_cast<Halves*>(to + copy * kTile) = pieces[copy];
        continue;
      }
    }
    *reinterpret_cast<Quad<T>*>(space.strip + corner + r * width) = weights.rows[r];
  }
}

// Queues the stored tiles' share of WX. Kept W is one product, or a few of its rows' slabs. A panel gives its own
// rows' share, and its mirror image the later rows'.
template <class T>
void multiply_weights(const Runtime& runtime, const Workspace<T>& space, const Panel& stored, int side) {
  const Operands<T>& x = space.operands[side];
  const Format format = x.gradient_split ? Format::bfloat16 : kFormatOf<T>;
  const Index problems = space.table.total.problem, bands = space.table.most_bands, width = x.padded_width();
  const Index band_depth = (x.gradient_split ? 3 : 1) * kTile;
  const auto multiply = [&](Rectangle part) {
    launch(runtime, write_strip<T>, problems * part.bands * part.column_bands, space, stored, part, side);
    const Index rows = part.bands * kTile, depth = part.column_bands * band_depth;
    runtime.multiply({format,
                      problems,
                      rows,
                      width,
                      depth,
                      {space.strip, rows * depth, depth, 1},
                      {advanced(x.for_gradient, format, part.first_column_band * band_depth * width),
                       bands * band_depth * width, width, 1},
                      {space.pulled + part.first_band * kTile * width, bands * kTile * width, width, 1}});
  };
  for (Index band = stored.first_band; band < stored.end_band; band += space.slab_bands) {
    multiply({band, lesser(space.slab_bands, stored.end_band - band), stored.first_band, bands - stored.first_band});
  }
  if (stored.end_band < bands) {
    multiply({stored.end_band, bands - stored.end_band, stored.first_band, stored.end_band - stored.first_band});
  }
}

}  // namespace fk::FK_PATH
