// The two d×d products of many float head fits, split into float16 pieces for the tensor cores.
//
// Along a product's depth, its left operand is [high, low, high] and its right one [low, high, high], so one sum has
// all three terms, with the small ones first. Each row of X and of W has a power of two of its own. The gradient's
// product sums over rows, so a row of Z' takes its row of X's, and then one power of two for the whole problem.
#pragma once

#include "cuda/cublas.cuh"
#include "cuda/fit.cuh"
#include "cuda/operands.cuh"
#include "cuda/stages.cuh"

namespace fk::FK_PATH {

// A batch of operands.
struct SplitMatrices {
  Float16* pieces;
  Index rows, width;
  bool is_left, is_stacked;  // the pieces lie one under another, and otherwise side by side

  static SplitMatrices take(Arena& arena, Index problems, Index rows, Index width, bool is_left, bool is_stacked) {
    return {arena.take<Float16>(problems * 3 * rows * width), rows, width, is_left, is_stacked};
  }
  FK_INLINE Index stride() const { return is_stacked ? width : 3 * width; }
  Matrices<const Float16> matrices() const { return {pieces, stride(), 3 * rows * width}; }

  // By a warp. Without a `row`, it stores zeros.
  FK_DEVICE void store(Index problem, Index i, const float* row, float unit, float scale) const {
    Float16* to = pieces + problem * 3 * rows * width + i * stride();
    const Index step = is_stacked ? rows * width : width;
    Threads<kWarp>{}.each_pack<float>(width, [&](Index k) {
      const Columns<float> values = row ? Threads<kWarp>{}.load(row + k, kColumnPack) : Columns<float>{};
      Columns<Float16> high, low;
#pragma unroll
      for (int c = 0; c < kColumnPack; ++c) {
        const Pieces split(values.at[c] * unit * scale);
        high.at[c] = split.high, low.at[c] = split.low;
      }
      high.store(to + k + (is_left ? 0 : step)), low.store(to + k + (is_left ? step : 0)),
          high.store(to + k + 2 * step);
    });
  }
};

// A row's largest magnitude, by a warp.
FK_DEVICE float largest_in(const float* row, Index width) {
  float largest = 0;
  Threads<kWarp>{}.each(row ? width : 0, [&](Index k) { largest = std::fmax(largest, std::abs(row[k])); });
  return join_lanes<Larger>(largest);
}

struct SplitFit {
  Fit<float> fit;
  Index rows;  // that each problem is padded to
  SplitMatrices x_by_rows, weight, x_stacked, z_gradient;
  float *x_scales, *weight_scales;  // of each row
  Count* largest_gradients;         // for each problem: the bits of a float
  float *z, *weight_gradient;

  SplitFit(Arena& arena, const Fit<float>& fit, Index most_rows)
      : fit(fit),
        rows(round_up(most_rows, kColumnPack)),
        x_by_rows(SplitMatrices::take(arena, problems(), rows, fit.width, true, false)),
        weight(SplitMatrices::take(arena, problems(), fit.width, fit.width, false, false)),
        x_stacked(SplitMatrices::take(arena, problems(), rows, fit.width, false, true)),
        z_gradient(SplitMatrices::take(arena, problems(), rows, fit.width, true, true)),
        x_scales(arena.take<float>(problems() * rows)),
        weight_scales(arena.take<float>(problems() * fit.width)),
        largest_gradients(arena.take<Count>(problems())),
        z(arena.take<float>(problems() * rows * fit.width)),
        weight_gradient(arena.take<float>(problems() * fit.width * fit.width)) {}

  FK_INLINE Index problems() const { return fit.table.total.problem; }

  // A problem's row i in an array of the whole batch's, or null past its last.
  template <class Number>
  FK_DEVICE Number* row_of(Number* array, Index problem, Index i) const {
    const Slice& slice = fit.table.slices[problem];
    return i < slice.n ? array + (slice.first_row + i) * fit.width : nullptr;
  }

  static FK_DEVICE float gradient_scale(Count largest) {
    return static_cast<float>(lesser(prescale_for(number_of<float>(largest)), 0x1p100));
  }
  // What the gradient's product is to be multiplied by.
  static FK_DEVICE float gradient_unit(Count largest) {
    return 1 / (kOperandScale * kOperandScale) / gradient_scale(largest);
  }
};

// In each of these stages, a task is one row.
struct SplitInputs {
  template <class Group>
  static FK_DEVICE void run(Group group, const SplitFit& split, Index problem, Index i) {
    const float* row = split.row_of(split.fit.x, problem, i);
    const float scale = static_cast<float>(prescale_for(largest_in(row, split.fit.width)));
    split.x_by_rows.store(problem, i, row, scale, kOperandScale);
    split.x_stacked.store(problem, i, row, scale, kOperandScale);
    if (group.leads()) split.x_scales[problem * split.rows + i] = scale;
  }
};

struct SplitWeights {
  template <class Group>
  static FK_DEVICE void run(Group group, const SplitFit& split, Index problem, Index i) {
    const Index width = split.fit.width;
    const float* row = split.fit.weight + problem * split.fit.weight_stride + i * width;
    const float scale = static_cast<float>(prescale_for(largest_in(row, width)));
    split.weight.store(problem, i, row, scale, kOperandScale);
    if (group.leads()) split.weight_scales[problem * width + i] = scale;
    if (group.leads() && i == 0) split.largest_gradients[problem] = 0;
  }
};

struct UnscaleProjection {
  template <class Group>
  static FK_DEVICE void run(Group group, const SplitFit& split, Index problem, Index i) {
    const Index width = split.fit.width, place = problem * split.rows + i;
    float* row = split.row_of(split.fit.z.rows, problem, i);
    const float unit = 1 / split.x_scales[place], *scales = split.weight_scales + problem * width;
    group.each(row ? width : 0, [&](Index k) {
      row[k] = split.z[place * width + k] / (kOperandScale * kOperandScale * scales[k]) * unit;
    });
  }
};

struct MeasureGradients {
  template <class Group>
  static FK_DEVICE void run(Group group, const SplitFit& split, Index problem, Index i) {
    const float largest = largest_in(split.row_of(split.fit.z.gradient, problem, i), split.fit.width);
    if (group.leads())
      raise_to(split.largest_gradients[problem], key_of(largest / split.x_scales[problem * split.rows + i]));
  }
};

struct SplitGradients {
  template <class Group>
  static FK_DEVICE void run(Group, const SplitFit& split, Index problem, Index i) {
    split.z_gradient.store(problem, i, split.row_of(split.fit.z.gradient, problem, i),
                           1 / split.x_scales[problem * split.rows + i],
                           kOperandScale * SplitFit::gradient_scale(split.largest_gradients[problem]));
  }
};

// Z = XWᵀ
inline void project_split(const Runtime& runtime, const SplitFit& split) {
  const Index problems = split.problems(), width = split.fit.width;
  Runner{runtime}.rows<SplitWeights>(split, problems, width);
  multiply_in_chunks(runtime, {problems, split.rows, width, 3 * width}, split.x_by_rows.matrices(),
                     split.weight.matrices().transposed(), Matrices<float>{split.z, width, split.rows * width}, false,
                     kMostDepth / 4, 2 * width);
  Runner{runtime}.rows<UnscaleProjection>(split, problems, split.rows);
}

// W' = Z'ᵀX, over each problem's `gradient_unit`.
inline void find_split_gradient(const Runtime& runtime, const SplitFit& split) {
  const Index problems = split.problems(), width = split.fit.width;
  Runner{runtime}.rows<MeasureGradients>(split, problems, split.rows);
  Runner{runtime}.rows<SplitGradients>(split, problems, split.rows);
  multiply_in_chunks(runtime, {problems, width, width, 3 * split.rows}, split.z_gradient.matrices().transposed(),
                     split.x_stacked.matrices(), Matrices<float>{split.weight_gradient, width, width * width}, false,
                     kMostDepth / 4, 2 * split.rows);
}

}  // namespace fk::FK_PATH
