// Matrix products on 64×64 tiles. A thread holds 4×4 of a tile in registers, and 16 neighbouring lanes hold a row.
#pragma once

#include "cuda/block.cuh"

namespace fk::FK_PATH {

// 64 is the usual batch of one domain, and gives a few-shot problem enough tiles to spread over the card.
constexpr int kTile = 64, kTileArea = kTile * kTile, kQuad = 4, kRowLanes = kTile / kQuad;

// Only workspace and shared memory are read this way, so a caller's tensors need no alignment.
template <class T>
struct alignas(16) Quad {
  T at[kQuad];
};

template <class T>
struct Fragment {
  Quad<T> rows[kQuad];

  FK_DEVICE T& operator()(int r, int c) { return rows[r].at[c]; }
  FK_DEVICE T operator()(int r, int c) const { return rows[r].at[c]; }
};

FK_DEVICE int fragment_row() { return thread() / kRowLanes * kQuad; }
FK_DEVICE int fragment_column() { return thread() % kRowLanes * kQuad; }

template <class Body>
FK_DEVICE void each_entry(Body body) {
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) body(r, c);
  }
}

// body(r, c, i, j) for this thread's entries of the tile at (row, column) that lie within the matrix.
template <class Body>
FK_DEVICE void each_inside(Index row, Index column, Index rows, Index columns, Body body) {
  each_entry([&](int r, int c) {
    const Index i = row + fragment_row() + r, j = column + fragment_column() + c;
    if (i < rows && j < columns) body(r, c, i, j);
  });
}

template <class T>
FK_DEVICE void store_tile(T* tile, const Fragment<T>& fragment) {
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    *reinterpret_cast<Quad<T>*>(tile + (fragment_row() + r) * kTile + fragment_column()) = fragment.rows[r];
  }
}

template <class T>
FK_DEVICE Fragment<T> load_tile(const T* tile, bool mirrored) {
  const T* corner =
      tile + (mirrored ? fragment_column() * kTile + fragment_row() : fragment_row() * kTile + fragment_column());
  Fragment<T> stored, fragment;
#pragma unroll
  for (int r = 0; r < kQuad; ++r) stored.rows[r] = *reinterpret_cast<const Quad<T>*>(corner + r * kTile);
  each_entry([&](int r, int c) { fragment(r, c) = mirrored ? stored(c, r) : stored(r, c); });
  return fragment;
}

// A slab is 64 bytes deep, so that a warp's loads fill whole sectors and double tiles fit in 48 KB.
template <class T>
constexpr int kSlabDepth = 64 / sizeof(T);

template <class T>
struct Slabs {
  Quad<T> of[2][kSlabDepth<T>][kRowLanes + 1];  // the spare quad spreads a transposing store over the banks
};

// Up to 64 lines of a row-major matrix: its rows if kByRow, and otherwise its columns.
template <class T, bool kByRow>
struct Lines {
  static constexpr int kDepth = kSlabDepth<T>, kLoads = kTile * kDepth / kThreads;
  const T* data;
  Index stride, count;

  FK_DEVICE Lines(const T* matrix, Index width, Index first, Index end)
      : data(matrix + (kByRow ? first * width : first)), stride(width), count(end - first) {}

  // Neighbouring threads read neighbouring addresses either way.
  static FK_DEVICE int line(int load) { return kByRow ? (thread() + load * kThreads) / kDepth : thread() % kTile; }
  static FK_DEVICE int step(int load) { return kByRow ? thread() % kDepth : (thread() + load * kThreads) / kTile; }

  FK_DEVICE void fetch(T* values, Index start, Index depth) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const Index k = start + step(load), i = line(load);
      values[load] = i < count && k < depth ? data[kByRow ? i * stride + k : k * stride + i] : T{0};
    }
  }

  static FK_DEVICE void stage(const T* values, Quad<T> (*slab)[kRowLanes + 1]) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load)
      slab[step(load)][line(load) / kQuad].at[line(load) % kQuad] = values[load];
  }
};

// The dot products of a's lines with b's. The next slab is fetched into registers while this one is multiplied.
// Ends with a barrier after the last read of a and b.
template <class T, bool kRowsOfA, bool kRowsOfB>
FK_DEVICE Fragment<T> multiply_tile(Lines<T, kRowsOfA> a, Lines<T, kRowsOfB> b, Index depth) {
  Slabs<T>& slabs = shared<Slabs<T>>();
  Fragment<T> sums{};
  T next_a[Lines<T, kRowsOfA>::kLoads], next_b[Lines<T, kRowsOfB>::kLoads];
  a.fetch(next_a, 0, depth);
  b.fetch(next_b, 0, depth);
  for (Index start = 0; start < depth; start += kSlabDepth<T>) {
    a.stage(next_a, slabs.of[0]);
    b.stage(next_b, slabs.of[1]);
    __syncthreads();  // the slabs are whole
    a.fetch(next_a, start + kSlabDepth<T>, depth);
    b.fetch(next_b, start + kSlabDepth<T>, depth);
#pragma unroll
    for (int k = 0; k < kSlabDepth<T>; ++k) {
      const Quad<T> left = slabs.of[0][k][thread() / kRowLanes], right = slabs.of[1][k][thread() % kRowLanes];
      each_entry([&](int r, int c) { sums(r, c) += left.at[r] * right.at[c]; });
    }
    __syncthreads();  // the slabs are free
  }
  return sums;
}

}  // namespace fk::FK_PATH
