// The two d×d products of many head fits at once, as batched products of the library's.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/split_fit.cuh"

namespace fk::FK_PATH {

// Copies each problem's rows into or out of an array that has `most_rows` for each. The rest of those are zero.
template <class T>
FK_KERNEL pad_rows(FK_ARGUMENT Fit<T> fit, Index most_rows, const T* from, T* to, bool into_padded) {
  const Index padded_row = block() * kWarps + warp(), problem = padded_row / most_rows, i = padded_row % most_rows;
  if (problem >= fit.table.total.problem) return;
  const Slice slice = fit.table.slices[problem];
  const Index padded = padded_row * fit.width, packed = (slice.first_row + i) * fit.width;
  for (Index k = lane(); k < fit.width; k += kWarp) {
    if (into_padded) to[padded + k] = i < slice.n ? from[packed + k] : T{0};
    if (!into_padded && i < slice.n) to[packed + k] = from[padded + k];
  }
}

template <class T>
class LibraryFit {
 public:
  T* weight_gradient;                        // (P, d, d)
  const Count* largest_gradients = nullptr;  // as in SplitFit

  // A ragged batch is padded to its largest problem, which tensor cores can afford far more of.
  static bool suits(const Fit<T>& fit, const Batch& batch, const Runtime& runtime) {
    const double rows = static_cast<double>(fit.table.total.first_row);
    const double most_padding = (runtime.tf32 && std::is_same_v<T, float>) || splits(fit, runtime) ? 8 : 2;
    return runtime.cublas_gemm && rows * fit.width * fit.width >= runtime.library_work &&
           batch.count() * largest(batch) <= most_padding * rows;
  }

  LibraryFit(Arena& arena, const Fit<T>& fit, const Batch& batch, const Runtime& runtime)
      : problems_(batch.count()), rows_(largest(batch)), ragged_(problems_ * rows_ != fit.table.total.first_row) {
    if constexpr (std::is_same_v<T, float>) {
      if (splits(fit, runtime)) {
        split_.emplace(arena, fit, rows_);
        weight_gradient = split_->weight_gradient, largest_gradients = split_->largest_gradients;
        return;
      }
    }
    weight_gradient = arena.take<T>(problems_ * fit.width * fit.width);
    for (T** padded : {&padded_x_, &padded_z_}) *padded = arena.take<T>(ragged_ * problems_ * rows_ * fit.width);
  }

  void start(const Runtime& runtime, const Fit<T>& fit) const {
    if (split_) return Runner{runtime}.rows<SplitInputs>(*split_, problems_, split_->rows);
    copy(runtime, fit, fit.x, padded_x_, true);
  }

  // Z = XWᵀ
  void project(const Runtime& runtime, const Fit<T>& fit) const {
    if constexpr (std::is_same_v<T, float>) {
      if (split_) return project_split(runtime, split_at(fit));
    }
    const Matrices<const T> weight{fit.weight, fit.width, fit.weight_stride};
    multiply(runtime, {problems_, rows_, fit.width, fit.width}, rows(fit, fit.x, padded_x_), weight.transposed(),
             rows(fit, fit.z.rows, padded_z_));
    copy(runtime, fit, padded_z_, fit.z.rows, false);
  }

  // W' = Z'ᵀX
  void find_gradient(const Runtime& runtime, const Fit<T>& fit) const {
    if (split_) return find_split_gradient(runtime, *split_);
    copy(runtime, fit, fit.z.gradient, padded_z_, true);
    multiply(runtime, {problems_, fit.width, fit.width, rows_},
             rows<const T>(fit, fit.z.gradient, padded_z_).transposed(), rows(fit, fit.x, padded_x_),
             Matrices<T>{weight_gradient, fit.width, fit.width * fit.width});
  }

 private:
  Index problems_, rows_;
  bool ragged_;
  T *padded_x_ = nullptr, *padded_z_ = nullptr;
  std::optional<SplitFit> split_;

  // It takes four more launches in each step, which only a batch of some size repays.
  static bool splits(const Fit<T>& fit, const Runtime& runtime) {
    const double work = static_cast<double>(fit.table.total.first_row) * fit.width * fit.width;
    return std::is_same_v<T, float> && !runtime.tf32 && fit.width % kColumnPack == 0 &&
           fit.table.total.problem <= Grid::kMostDeep && work >= 16 * runtime.library_work;
  }

  // With a history, the weights move at each step.
  SplitFit split_at(const Fit<float>& fit) const {
    SplitFit split = *split_;
    split.fit = fit;
    return split;
  }

  static Index largest(const Batch& batch) { return *std::max_element(batch.sizes.begin(), batch.sizes.end()); }

  template <class Element>
  Matrices<Element> rows(const Fit<T>& fit, Element* packed, T* padded) const {
    return {ragged_ ? padded : packed, fit.width, rows_ * fit.width};
  }

  void copy(const Runtime& runtime, const Fit<T>& fit, const T* from, T* to, bool into_padded) const {
    if (ragged_) launch(runtime, pad_rows<T>, blocks_of(problems_ * rows_, kWarps), fit, rows_, from, to, into_padded);
  }
};

}  // namespace fk::FK_PATH
