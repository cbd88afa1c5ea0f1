// Our own matrix product, on patches of 64×64. A thread holds 4×4 of a patch, and 16 neighbouring lanes hold a row.
#pragma once

#include "cuda/block.cuh"

namespace fk::FK_PATH {

// 64 is the usual batch of one domain, and gives a few-shot problem enough patches to spread over the GPU.
constexpr int kPatch = 64, kPatchArea = kPatch * kPatch, kQuad = 4, kRowLanes = kPatch / kQuad;
constexpr Index kMostDepth = 4096;  // that one sum runs over. Longer float sums lose digits

template <class T>
using Quad = Pack<T, kQuad>;

// A thread's entries of a matrix: four neighbouring columns of some neighbouring rows.
template <class T, int kRows = kQuad>
struct Fragment {
  Quad<T> rows[kRows];

  FK_DEVICE T& operator()(int r, int c) { return rows[r].at[c]; }
  FK_DEVICE T operator()(int r, int c) const { return rows[r].at[c]; }

  // Returns the first rows, whose place the others take.
  template <int kCount>
  FK_DEVICE Fragment<T, kCount> shift_out() {
    Fragment<T, kCount> first;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      (r < kCount ? first.rows[r % kCount] : rows[(r + kRows - kCount) % kRows]) = rows[r];
    return first;
  }

  FK_DEVICE void operator+=(const Fragment& other) {
#pragma unroll
    for (int at = 0; at < kRows * kQuad; ++at) (*this)(at / kQuad, at % kQuad) += other(at / kQuad, at % kQuad);
  }
};

FK_DEVICE int fragment_row() { return thread() / kRowLanes * kQuad; }
FK_DEVICE int fragment_column() { return thread() % kRowLanes * kQuad; }

template <int kRows = kQuad, class Body>
FK_DEVICE void each_entry(Body body) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) body(r, c);
  }
}

// body(r, c, i, j) for this thread's entries of the patch at (row, column) that lie within the matrix.
template <class Body>
FK_DEVICE void each_inside(Index row, Index column, Index rows, Index columns, Body body) {
  each_entry([&](int r, int c) {
    const Index i = row + fragment_row() + r, j = column + fragment_column() + c;
    if (i < rows && j < columns) body(r, c, i, j);
  });
}

// The last of the 64 lines from `first` that lies before `end`.
FK_DEVICE int last_line(Index first, Index end) { return static_cast<int>(lesser<Index>(kPatch, end - first)) - 1; }

template <class T>
FK_DEVICE void store_patch(T* patch, Index stride, const Fragment<T>& fragment) {
#pragma unroll
  for (int r = 0; r < kQuad; ++r) fragment.rows[r].store(patch + (fragment_row() + r) * stride + fragment_column());
}

template <class T>
FK_DEVICE void store_mirrored_patch(T* patch, Index stride, const Fragment<T>& fragment) {
#pragma unroll
  for (int c = 0; c < kQuad; ++c) {
    const Quad<T> column{{fragment(0, c), fragment(1, c), fragment(2, c), fragment(3, c)}};
    column.store(patch + (fragment_column() + c) * stride + fragment_row());
  }
}

template <class T>
FK_DEVICE Fragment<T> load_patch(const T* patch, Index stride) {
  Fragment<T> fragment;
#pragma unroll
  for (int r = 0; r < kQuad; ++r)
    fragment.rows[r] = Quad<T>::from(patch + (fragment_row() + r) * stride + fragment_column());
  return fragment;
}

// A layer is 64 bytes deep, so that a warp's loads fill whole sectors and double patches fit in 48 KB.
template <class T>
constexpr int kLayerDepth = 64 / sizeof(T);

template <class T>
struct Layers {
  Quad<T> of[2][kLayerDepth<T>][kRowLanes + 1];  // the spare quad spreads a transposing store over the banks
};

// One operand of a product: 64 lines, each `depth` deep. A Source has
//     int locate(line), which is asked once for each line;
//     Raw fetch(what that gave, k), which only loads, so that it can be in flight during the layer before;
//     T decode(Raw), which gives zero for Raw{}; and
//     kAlongDepth, whether a line's elements are neighbours in memory.
template <class T, class Source>
struct Operand {
  static constexpr int kDepth = kLayerDepth<T>, kLoads = kPatch * kDepth / kThreads;
  const Source& source;
  typename Source::Raw next[kLoads];
  int located[kLoads];

  FK_DEVICE explicit Operand(const Source& source) : source(source), next{} {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) located[load] = source.locate(line(load));
  }

  // Neighbouring threads read neighbouring addresses either way.
  static FK_DEVICE int line(int load) {
    return Source::kAlongDepth ? thread() / kDepth + load * (kThreads / kDepth) : thread() % kPatch;
  }
  static FK_DEVICE int step(int load) {
    return Source::kAlongDepth ? thread() % kDepth : thread() / kPatch + load * (kThreads / kPatch);
  }

  FK_DEVICE void fetch(int start, int end) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int k = start + step(load);
      next[load] = k < end ? source.fetch(located[load], k) : typename Source::Raw{};
    }
  }

  FK_DEVICE void stage(Quad<T> (*layer)[kRowLanes + 1]) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      layer[step(load)][line(load) / kQuad].at[line(load) % kQuad] = source.decode(next[load]);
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

  FK_DEVICE int locate(int line) const { return lesser(line, last); }
  FK_DEVICE Raw fetch(int located, Index k) const { return data[kByRow ? located * stride + k : k * stride + located]; }
  FK_DEVICE T decode(Raw raw) const { return raw; }
};

// What a product sums, from an element of each operand, for the entry (r, c) of a thread's fragment.
struct Times {
  template <class T>
  FK_DEVICE T operator()(int, int, T left, T right) const {
    return left * right;
  }
};

struct SquaredDifference {
  template <class T>
  FK_DEVICE T operator()(int, int, T left, T right) const {
    return (left - right) * (left - right);
  }
};

// Adds the sums of `term` for a's lines with b's, over the depths from `begin` to `end`. The next layer is fetched into
// registers while this one is multiplied. Ends with a barrier after the last read of a and b. With kInChunks, no one
// sum is longer than kMostDepth.
template <bool kInChunks = false, class T, class A, class B, class Summand = Times>
FK_DEVICE void add_product(Fragment<T>& sums, const A& a, const B& b, int begin, int end, Summand term = {}) {
  Layers<T>& layers = shared<Layers<T>>();
  Operand<T, A> left_operand(a);
  Operand<T, B> right_operand(b);
  Fragment<T> earlier{};
  left_operand.fetch(begin, end);
  right_operand.fetch(begin, end);
  for (int start = begin; start < end; start += kLayerDepth<T>) {
    left_operand.stage(layers.of[0]);
    right_operand.stage(layers.of[1]);
    __syncthreads();  // the layers are whole
    left_operand.fetch(start + kLayerDepth<T>, end);
    right_operand.fetch(start + kLayerDepth<T>, end);
#pragma unroll
    for (int k = 0; k < kLayerDepth<T>; ++k) {
      const Quad<T> left = layers.of[0][k][thread() / kRowLanes], right = layers.of[1][k][thread() % kRowLanes];
      each_entry([&](int r, int c) { sums(r, c) += term(r, c, left.at[r], right.at[c]); });
    }
    __syncthreads();  // the layers are free
    if (kInChunks && (start + kLayerDepth<T>) % kMostDepth == 0) earlier += sums, sums = {};
  }
  if (kInChunks) sums += earlier;
}

template <class T, bool kRowsOfA, bool kRowsOfB>
FK_DEVICE Fragment<T> multiply_patch(Lines<T, kRowsOfA> a, Lines<T, kRowsOfB> b, Index depth) {
  Fragment<T> sums{};
  add_product(sums, a, b, 0, depth);
  return sums;
}

}  // namespace fk::FK_PATH
