// The kernel functions, as a tile kernel is compiled for them. RBF on two inputs has kernels of its own, which have no
// branch and long runs. One more serves everything else, and chooses its function once for each row.
#pragma once

#include "cuda/entries.cuh"

// A family has the rows of a run, and the blocks that are resident on a multiprocessor, which share its registers.
#define FK_FAMILY_KERNEL(Family) __global__ void __launch_bounds__(kThreads, Family::kResident)

namespace fk::FK_PATH {

// K' and ∂K'/∂D, for a lane's columns of one row.
template <class T>
using KernelRow = Quad<KernelValue<T>>;

template <Kernel kKernel, class T>
FK_DEVICE KernelRow<T> evaluate_row(const Radial<T>& radial, const Quad<T>& entries) {
  KernelRow<T> kernel;
#pragma unroll
  for (int c = 0; c < kQuad; ++c) kernel.at[c] = evaluate<kKernel>(radial, entries.at[c]);
  return kernel;
}

// At any bandwidth, by the series that keeps the digits of a wide one.
struct Rbf {
  using Real = float;
  static constexpr int kRun = 8, kResident = 2;
  static constexpr bool kGeneral = false;

  static FK_DEVICE KernelRow<float> evaluate(const Workspace<float>&, int, const Radial<float>& radial,
                                             const Quad<float>& entries) {
    return evaluate_row<Kernel::rbf>(radial, entries);
  }
};

FK_DEVICE float power_of_two(float exponent) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
#else
  return exponent < -126 ? 0 : bits_as<float>(bits_as<int>(std::exp2(exponent)) & -2);  // as coarse as that is
#endif
}

// For halves, at the median or not much wider, the GPU's own exponential has digits enough.
struct MedianRbf : Rbf {
  static FK_DEVICE KernelRow<float> evaluate(const Workspace<float>&, int, const Radial<float>& radial,
                                             const Quad<float>& entries) {
    KernelRow<float> kernel;
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      const float power = power_of_two(entries.at[c] * radial.rate);
      kernel.at[c] = {power * radial.gain - radial.shift * radial.gain, power * radial.slope};
    }
    return kernel;
  }
};

// Any kernel, with labels or without, and for W any number of scales.
template <class T>
struct General {
  using Real = T;
  static constexpr int kRun = 16 / sizeof(T), kResident = 8 / sizeof(T);
  static constexpr bool kGeneral = true;

  static FK_DEVICE KernelRow<T> evaluate(const Workspace<T>& space, int side, const Radial<T>& radial,
                                         const Quad<T>& entries) {
    // The sums and W must agree to the last digit, whichever family makes each.
    if constexpr (std::is_same_v<T, float>) {
      if (space.is_median_rbf && side < space.sides) return MedianRbf::evaluate(space, side, radial, entries);
    }
    KernelRow<T> kernel{};
    with_kernel(side < space.sides ? space.call.options.kernel : Kernel::linear,
                [&](auto constant) { kernel = evaluate_row<decltype(constant)::value>(radial, entries); });
    return kernel;
  }
};

// Calls `body` with the fastest family that serves the call.
template <class T, class Body>
void with_family(const Workspace<T>& space, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (space.call.options.kernel == Kernel::rbf && space.sides == 2)
      return space.is_median_rbf ? body(MedianRbf{}) : body(Rbf{});
  }
  body(General<T>{});
}

// A run of one side's entries, and of the other's.
template <class T, int kRun>
struct RunPair {
  Fragment<T, kRun> own, other;
};

// Both sides of a tile. The whole block makes it, and may read it after a barrier.
template <class Family, class T = typename Family::Real>
struct BothSides {
  static constexpr int kRun = Family::kRun;
  const Workspace<T>& space;
  const Tile& tile;
  Runs<T, 0> own;
  Runs<T, 1> other;

  FK_DEVICE BothSides(const Workspace<T>& space, const Tile& tile, int side)
      : space(space), tile(tile), own({space, tile, side}, tile), other({space, tile, 1 - side}, tile) {}

  // body(the first row of a part, its RunPair), for a run in parts of kRows rows. The parts are a true loop: given all
  // of a run's arithmetic at once, the compiler starts too much of it, and spills.
  template <int kRows = kRun, class Body>
  FK_DEVICE void each_part(int first, Body body) const {
    const bool has_other = !Family::kGeneral || space.sides == 2;
    RunPair<T, kRun> loaded{own.template load<kRun>(first),
                            has_other ? other.template load<kRun>(first) : same_class(first)};
    __syncwarp();  // or the compiler puts off half of the loads
#pragma unroll 1
    for (int done = 0; done < kRun; done += kRows) {
      const int begin = first + done;
      RunPair<T, kRows> part{loaded.own.template shift_out<kRows>(), loaded.other.template shift_out<kRows>()};
      own.convert(part.own, begin), other.convert(part.other, begin);
      body(begin, part);
    }
  }

  FK_DEVICE RunPair<T, kRun> run(int first) const {
    RunPair<T, kRun> whole;
    each_part(first, [&](int, const RunPair<T, kRun>& part) { whole = part; });
    return whole;
  }

 private:
  // The entries of labels, or zeros where there is no y.
  FK_DEVICE Fragment<T, kRun> same_class(int first) const {
    Fragment<T, kRun> same{};
    if (!space.call.labels) return same;
    const Index* labels = space.call.labels + space.slice().first_row;
    each_entry<kRun>([&](int r, int c) {
      same(r, c) = labels[lesser(tile.row + first + r, tile.n - 1)] ==
                   labels[lesser(tile.column + lane_column() + c, tile.n - 1)];
    });
    return same;
  }
};

// body(r, c, the side's KernelValue, the other's K'), for a run of each. Rows are evaluated in turn, to hold few
// numbers.
template <class Family, class T, int kRun, class Body>
FK_DEVICE void each_kernel_pair(const Workspace<T>& space, int side, const Radial<T>& own, const Radial<T>& other,
                                const RunPair<T, kRun>& runs, Body body) {
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    const KernelRow<T> l = Family::evaluate(space, 1 - side, other, runs.other.rows[r]);
    const KernelRow<T> k = Family::evaluate(space, side, own, runs.own.rows[r]);
#pragma unroll
    for (int c = 0; c < kQuad; ++c) body(r, c, k.at[c], l.at[c].value);
  }
}

}  // namespace fk::FK_PATH
