// The forms vᵀMv of many vectors, by the library. M is split, and the vectors are exact in one float16 piece.
//
// Each band of the cover is multiplied by the rows of V that its window meets, as one strided batch.
#pragma once

#include "cuda/vectors.cuh"

namespace fk::FK_PATH {

// A thread for each number of V, which is repeated as the rows' operand is.
static FK_KERNEL pack_vectors(FK_ARGUMENT Workspace<float> space) {
  const Vectors& vectors = space.call.vectors;
  const Index at = block() * kThreads + thread(), k = at % space.padded_vectors(), row = at / space.padded_vectors();
  const Index i = row % space.cover.padded();
  if (row >= space.cover.repeated()) return;
  const bool exists = i < space.n() && k < vectors.count;
  space.vector_operand[at] =
      nearest_float16(exists ? widened(static_cast<const BFloat16*>(vectors.data)[i * vectors.count + k]) : 0);
}

// A thread for each vector, in each strip of the slab's rows.
static FK_KERNEL add_forms(FK_ARGUMENT Workspace<float> space, Slab slab, int number) {
  const Vectors& vectors = space.call.vectors;
  const Index k = Index{blockIdx.y} * kThreads + thread(), stride = space.padded_vectors();
  const Index top = block() * kPatch, row = Index{slab.first} * kTile + top;
  if (k >= vectors.count || row >= space.n()) return;
  float form = 0;
#pragma unroll 8
  for (int r = 0; r < lesser<Index>(kPatch, space.n() - row); ++r)
    form += widened(space.vector_operand[(row + r) * stride + k]) * space.vector_products[(top + r) * stride + k];
  static_cast<float*>(vectors.out)[(row / kPatch * space.call.options.terms + number) * vectors.count + k] =
      form / space.entry_scale(number);
}

inline void multiply_forms(const Runtime& runtime, const Workspace<float>& space, Slab slab) {
  const Cover& cover = space.cover;
  const Index count = space.padded_vectors(), height = cover.band * kTile;
  if (slab.first == 0) {
    clear(runtime, space.own_operand, cover.area() * sizeof(float));  // the bands' corners stay zero
    launch(runtime, pack_vectors, blocks_of(cover.repeated() * count, kThreads), space);
  }
  const ProductShape shape{blocks_of(slab.count, cover.band), height, count, cover.window()};
  const Matrices<const Float16> high{space.entry_pieces(), cover.window(), height * cover.window()};
  const Matrices<const Float16> vectors{space.vector_operand + slab.first * kTile * count, count, height * count};
  const Matrices<float> products{space.vector_products, count, height * count};
  for (int number = 0; number < space.call.options.terms; ++number) {
    launch(runtime, write_entries<true, float>, space.tile_grid(slab), space, slab, number);
    multiply(runtime, shape, high.moved(cover.area()), vectors, products);
    multiply_in_chunks(runtime, shape, high, vectors, products, true, kMostDepth);
    launch(runtime, add_forms, {slab.count * (kTile / kPatch), blocks_of(count, kThreads)}, space, slab, number);
  }
}

}  // namespace fk::FK_PATH
