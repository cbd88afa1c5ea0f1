// The linear kernel in feature space: its two products, C = ZᵀZ and ZM, by the library, round one packing of Z.
#pragma once

#include "common/linear.h"
#include "cuda/cublas.cuh"
#include "cuda/stages.cuh"
#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// From an H100's rates of multiplying and of moving bytes. The tiles' products of this kernel are always split.
constexpr LinearCosts kLinearCosts{2, 3000, 1000, 3000};

// Floats are multiplied in float16 pieces, and doubles as they are.
template <class T>
using Piece = std::conditional_t<std::is_same_v<T, float>, Float16, double>;

// A batch of operands, and their low pieces if they have any.
template <class T>
struct InPieces {
  Piece<T>*high, *low;

  static InPieces take(Arena& arena, Index count, bool splits) {
    return {arena.take<Piece<T>>(count), splits ? arena.take<Piece<T>>(count) : nullptr};
  }

  // Stores kOperandScale times the numbers, and returns them as a product will see them.
  template <int kCount>
  FK_DEVICE Pack<T, kCount> store(Index at, Pack<T, kCount> numbers) const {
    Pack<Piece<T>, kCount> highs, lows;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if constexpr (std::is_same_v<T, float>) {
        const Pieces pieces(numbers.at[c] * kOperandScale);
        highs.at[c] = pieces.high, lows.at[c] = pieces.low;
        if (!low) numbers.at[c] = widened(pieces.high) * (1 / kOperandScale);
      } else {
        highs.at[c] = numbers.at[c] * kOperandScale, lows.at[c] = 0;
      }
    }
    highs.store(high + at);
    if (low) lows.store(low + at);
    return numbers;
  }
};

// How a group's rows are cut into parts of C, which the library sums apart, as one batch.
struct RowParts {
  Index count, depth, most_depth;
  bool splits;

  RowParts(const Dependence& call, Index room) {
    constexpr Index kMostEntries = Index{1} << 27;  // in all parts together. Beyond it, a part takes several calls
    splits = call.format[0] == Format::float32 || call.format[1] == Format::float32;
    most_depth = splits ? kMostDepth / 4 : kMostDepth;
    count = std::clamp<Index>(kMostEntries / JointColumns(call, kColumnPack).area(), 1, blocks_of(room, most_depth));
    depth = round_up(blocks_of(room, count), kColumnPack);
  }
};

template <class T>
struct LinearSpace : LinearWork<T, T> {
  static constexpr double kProductUnit = 1.0 / kOperandScale / kOperandScale;

  Placements placed;
  RowParts cut;
  Index first_problem, padded_rows;
  InPieces<T> joint;       // Z: (problems, padded_rows, columns)
  InPieces<T> weights[2];  // M: (problems, depth, width)
  T* pulled[2];            // ZM: (problems, padded_rows, width)

  LinearSpace(Arena& arena, const Dependence& call, Index first_problem, Index problems, Index room)
      : LinearWork<T, T>(arena, call, kColumnPack, nullptr, problems, room, RowParts(call, room).count, kProductUnit),
        placed(arena, call, problems, room),
        cut(call, room),
        first_problem(first_problem),
        padded_rows(cut.count * cut.depth),
        joint(InPieces<T>::take(arena, problems * padded_rows * this->columns.total(), cut.splits)) {
    this->placements = placed.table;
    for (int side = 0; side < 2; ++side) {
      const Index wanted = call.gradient[side] ? problems : 0;
      // M is always split: near a CKA of 1, its two blocks' products almost cancel.
      weights[side] = InPieces<T>::take(arena, wanted * this->moments_area(side), std::is_same_v<T, float>);
      pulled[side] = arena.take<T>(wanted * padded_rows * this->columns.width[side]);
    }
  }
};

// A task is one row of Z.
struct PackJointRows {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const LinearSpace<T>& space, Index problem, Index i) {
    const Index first = (problem * space.padded_rows + i) * space.columns.total();
    write_joint_row(
        group, space, problem, i,
        [&](Index column, Columns<T> pack) { return space.joint.store(first + column, pack); },
        [&](Index column, T number) { space.joint.store(first + column, Pack<T, 1>{{number}}); });
    if (space.call.owner && i < space.room && group.leads())
      space.call.owner[problem * space.room + i] = space.first_problem + problem;
  }
};

// A task is one row of each side's M.
struct PackWeights {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const LinearSpace<T>& space, Index problem, Index row) {
    const JointColumns& columns = space.columns;
    for (int side = 0; side < 2; ++side) {
      if (!space.call.gradient[side] || row < columns.begin(side) || row >= columns.end(side)) continue;
      const Index first = space.moment_row(problem, side, row) - space.moments[side];
      write_weight_row(group, space, problem, side, row,
                       [&](Index k, Columns<T> pack) { space.weights[side].store(first + k, pack); });
    }
  }
};

// A task is one row of the input.
struct FinishLinearGradient {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const LinearSpace<T>& space, Index problem, Index i) {
    write_linear_gradient(group, space, problem, i, [&](int side, Index k) {
      const T* row = space.pulled[side] + (problem * space.padded_rows + i) * space.columns.width[side];
      return Columns<T>::from(row + k) * static_cast<T>(space.kProductUnit);
    });
  }
};

// Queues out = a·b, with the small terms first. `left` and `right` turn a piece's first element into its matrices.
template <class T, class Left, class Right>
void multiply_pieces(const Runtime& runtime, ProductShape shape, InPieces<T> a, Left left, InPieces<T> b, Right right,
                     Matrices<T> out, Index most_depth) {
  if (a.low) multiply(runtime, shape, left(a.low), right(b.high), out);
  if (b.low) multiply(runtime, shape, left(a.high), right(b.low), out, a.low != nullptr);
  multiply_in_chunks(runtime, shape, left(a.high), right(b.high), out, a.low || b.low, most_depth);
}

template <class T>
void sum_moments(const Runtime& runtime, const LinearSpace<T>& space) {
  const JointColumns& columns = space.columns;
  const auto block = [&](Index row, Index end_row, Index column) {
    const auto from = [&](const Piece<T>* z, Index first) {
      return Matrices<const Piece<T>>{z + first, columns.total(), space.cut.depth * columns.total()};
    };
    multiply_pieces(
        runtime, {space.problems * space.parts, end_row - row, columns.total() - column, space.cut.depth}, space.joint,
        [&](const Piece<T>* z) { return from(z, row).transposed(); }, space.joint,
        [&](const Piece<T>* z) { return from(z, column); },
        Matrices<T>{space.sums + columns.place(row, column), columns.depth(0), columns.area()}, space.cut.most_depth);
  };
  block(0, columns.first(1), columns.begin(0));
  if (columns.has_own) block(columns.first(1), columns.total(), columns.first(1));
}

template <class T>
void pull_side(const Runtime& runtime, const LinearSpace<T>& space, int side) {
  using Operands = Matrices<const Piece<T>>;
  const JointColumns& columns = space.columns;
  const Index width = columns.width[side], rows = space.padded_rows;
  multiply_pieces(
      runtime, {space.problems, rows, width, columns.depth(side)}, space.joint,
      [&](const Piece<T>* z) { return Operands{z + columns.begin(side), columns.total(), rows * columns.total()}; },
      space.weights[side], [&](const Piece<T>* m) { return Operands{m, width, space.moments_area(side)}; },
      Matrices<T>{space.pulled[side], width, rows * width}, kMostDepth);
}

template <class T>
void run_group(const Runtime& runtime, const LinearSpace<T>& space) {
  const Runner runner{runtime};
  write_placements(runtime, space.call, space.placed, space.problems, space.room);
  queue_centring(runner, space);
  runner.rows<PackJointRows>(space, space.problems, space.padded_rows);
  sum_moments(runtime, space);
  queue_statistic(runner, space);
  if (!wants_gradient(space.call)) return;
  runner.rows<WritePulls>(space, space.problems, blocks_of(space.columns.total(), WritePulls::kColumns));
  runner.rows<PackWeights>(space, space.problems, space.columns.total());
  for (int side = 0; side < 2; ++side) {
    if (space.call.gradient[side]) pull_side(runtime, space, side);
  }
  runner.rows<FinishLinearGradient>(space, space.problems, space.room);
}

// Its products are the library's alone. A ragged batch runs a problem at a time, so each must be worth its launches.
inline bool takes_feature_space(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const double least = *std::min_element(batch.sizes.begin(), batch.sizes.end());
  const double together = batch.sizes.size() == 1 ? batch.count() : 1;
  const double tile_work = together * least * least * (call.width[0] + call.width[1]);
  return runtime.cublas_gemm && tile_work >= runtime.library_work && suits_feature_space(call, batch, kLinearCosts);
}

// Groups of problems that fit the budget together run one after another, in the same memory.
template <class T>
void run_linear(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const auto lay_out = [&](Arena& arena, const Slice& origin, Index count) {
    return LinearSpace<T>(arena, call_from(call, origin, count), origin.problem, count, origin.room);
  };
  const auto bytes_of_group = [&](const Slice& origin, Index count) {
    Arena measure;
    lay_out(measure, origin, count);
    return measure.bytes();
  };
  std::vector<std::pair<Slice, Index>> groups;
  Index bytes = 0;
  for (Slice origin = totals_of(batch, 0); origin.problem < batch.count();) {
    Index count = batch.sizes.size() == 1 ? count_alike(call, batch, origin.problem) : 1;
    while (count > 1 && bytes_of_group(origin, count) > runtime.tile_budget) count = blocks_of(count, 2);
    groups.emplace_back(origin, count);
    bytes = greater(bytes, bytes_of_group(origin, count));
    while (count--) origin = origin.next(batch.size(origin.problem + 1));
  }
  void* memory = runtime.allocate(bytes);
  for (const auto& [origin, count] : groups) {
    Arena arena(memory);
    run_group(runtime, lay_out(arena, origin, count));
  }
}

}  // namespace fk::FK_PATH
