// Matrix products on 64×64 tiles. A thread holds 4×4 of a tile in registers, and 16 neighbouring lanes hold a row.
#pragma once

#include "cuda/block.cuh"

namespace fk::FK_PATH {

// 64 is the usual batch of one domain, and gives a few-shot problem enough tiles to spread over the GPU.
constexpr int kTile = 64, kTileArea = kTile * kTile, kQuad = 4, kRowLanes = kTile / kQuad;
constexpr Index kMostDepth = 4096;  // that one sum runs over. Longer float sums lose digits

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

  FK_DEVICE void operator+=(const Fragment& other) {
#pragma unroll
    for (int at = 0; at < kQuad * kQuad; ++at) (*this)(at / kQuad, at % kQuad) += other(at / kQuad, at % kQuad);
  }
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

// The last of the 64 lines from `first` that lies before `end`.
FK_DEVICE int last_line(Index first, Index end) { return static_cast<int>(lesser<Index>(kTile, end - first)) - 1; }

template <class T>
FK_DEVICE void store_tile(T* tile, const Fragment<T>& fragment) {
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    *reinterpret_cast<Quad<T>*>(tile + (fragment_row() + r) * kTile + fragment_column()) = fragment.rows[r];
  }
}

template <class T>
FK_DEVICE Fragment<T> load_tile(const T* tile, bool mirrored = false, Index stride = kTile) {
  const T* corner =
      tile + (mirrored ? fragment_column() * stride + fragment_row() : fragment_row() * stride + fragment_column());
  Fragment<T> stored, fragment;
#pragma unroll
  for (int r = 0; r < kQuad; ++r) stored.rows[r] = *reinterpret_cast<const Quad<T>*>(corner + r * stride);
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

// One operand of a product: 64 lines, each `depth` deep. A Source has
//     Raw fetch(line, k), which only loads, so that it can be in flight during the slab before;
//     T decode(Raw), which gives zero for Raw{}; and
//     kAlongDepth, whether a line's elements are neighbours in memory.
template <class T, class Source>
struct Operand {
  static constexpr int kDepth = kSlabDepth<T>, kLoads = kTile * kDepth / kThreads;
  const Source& source;
  typename Source::Raw next[kLoads];

  // Neighbouring threads read neighbouring addresses either way.
  static FK_DEVICE int line(int load) {
    return Source::kAlongDepth ? thread() / kDepth + load * (kThreads / kDepth) : thread() % kTile;
  }
  static FK_DEVICE int step(int load) {
    return Source::kAlongDepth ? thread() % kDepth : thread() / kTile + load * (kThreads / kTile);
  }

  FK_DEVICE void fetch(Index start, Index end) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const Index k = start + step(load);
      next[load] = k < end ? source.fetch(line(load), k) : typename Source::Raw{};
    }
  }

  FK_DEVICE void stage(Quad<T> (*slab)[kRowLanes + 1]) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      slab[step(load)][line(load) / kQuad].at[line(load) % kQuad] = source.decode(next[load]);
    }
  }
};

// A Source in a row-major matrix: its rows if kByRow, and otherwise its columns. Lines past the end repeat the last.
template <class T, bool kByRow>
struct Lines {
  using Raw = T;
  static constexpr bool kAlongDepth = kByRow;
  const T* data;
  Index stride;
  int last;

  FK_DEVICE Lines(const T* matrix, Index width, Index first, Index end)
      : data(matrix + (kByRow ? first * width : first)), stride(width), last(last_line(first, end)) {}

  FK_DEVICE Raw fetch(int line, Index k) const {
    return data[kByRow ? lesser(line, last) * stride + k : k * stride + lesser(line, last)];
  }
  FK_DEVICE T decode(Raw raw) const { return raw; }
};

// Adds the dot products of a's lines with b's, or with kDistances their squared distances, over the depths from
// `begin` to `end`. The next slab is fetched into registers while this one is multiplied. Ends with a barrier after
// the last read of a and b.
template <bool kDistances = false, class T, class A, class B>
FK_DEVICE void add_product(Fragment<T>& sums, const A& a, const B& b, Index begin, Index end) {
  Slabs<T>& slabs = shared<Slabs<T>>();
  Operand<T, A> left_operand{a, {}};
  Operand<T, B> right_operand{b, {}};
  left_operand.fetch(begin, end);
  right_operand.fetch(begin, end);
  for (Index start = begin; start < end; start += kSlabDepth<T>) {
    left_operand.stage(slabs.of[0]);
    right_operand.stage(slabs.of[1]);
    __syncthreads();  // the slabs are whole
    left_operand.fetch(start + kSlabDepth<T>, end);
    right_operand.fetch(start + kSlabDepth<T>, end);
#pragma unroll
    for (int k = 0; k < kSlabDepth<T>; ++k) {
      const Quad<T> left = slabs.of[0][k][thread() / kRowLanes], right = slabs.of[1][k][thread() % kRowLanes];
      each_entry([&](int r, int c) {
        const T difference = left.at[r] - right.at[c];
        sums(r, c) += kDistances ? difference * difference : left.at[r] * right.at[c];
      });
    }
    __syncthreads();  // the slabs are free
  }
}

template <class T, bool kRowsOfA, bool kRowsOfB>
FK_DEVICE Fragment<T> multiply_tile(Lines<T, kRowsOfA> a, Lines<T, kRowsOfB> b, Index depth) {
  Fragment<T> sums{};
  add_product(sums, a, b, 0, depth);
  return sums;
}

}  // namespace fk::FK_PATH
