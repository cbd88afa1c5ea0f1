// The linear kernel in feature space, first half: from the rows to their moments. It is O(n·d²), where tiles are
// O(n²·d). docs/derivations.md has the formulas.
//
// Each row of Z is [x | 1, |x|², |y|² | y], centred and scaled, so that one product, C = ZᵀZ, holds every sum over rows
// that the statistic needs. A device makes that product. The few heavy rows, whose squares would swamp it, are zeros in
// Z and become probes: vectors that C is multiplied by. Probe 0 is the sum of the other, light rows.
#pragma once

#include "common/placement.h"
#include "common/samples.h"
#include "common/stages.h"
#include "common/statistics.h"

namespace fk::FK_PATH {

constexpr int kHeavyOfSide = 8, kProbes = 1 + 2 * kHeavyOfSide;
constexpr int kHeavyLength = 4;  // times the typical row's
constexpr int kCentreGroups = 27;

// The columns between x and y. A norm has two, so that it keeps its digits even in float16.
enum Extra { kOnes, kNormX, kNormY, kRestOfNormX, kRestOfNormY, kExtras };

// Z's columns. Each of its three parts is padded to whole packs.
struct JointColumns {
  Index width[2], between;
  bool has_own;  // CKA needs each side's product with itself, and HSIC does not

  JointColumns(const Dependence& call, Index pack)
      : width{round_up(call.width[0], pack), round_up(call.width[1], pack)},
        between(round_up(kExtras, pack)),
        has_own(call.options.statistic == Statistic::cka) {}

  FK_INLINE Index extra(int which) const { return width[0] + which; }
  FK_INLINE Index first(int side) const { return side ? width[0] + between : 0; }
  FK_INLINE Index total() const { return first(1) + width[1]; }

  // The columns that meet this side's, which are also those that its gradient is made from.
  FK_INLINE Index begin(int side) const { return has_own || side == 1 ? 0 : extra(0); }
  FK_INLINE Index end(int side) const { return has_own || side == 0 ? total() : first(1); }
  FK_INLINE Index depth(int side) const { return end(side) - begin(side); }

  // A device sums the rows of C before end(1), and its columns from begin(0), at least on and above the diagonal.
  FK_INLINE Index area() const { return depth(1) * depth(0); }
  FK_INLINE Index place(Index row, Index column) const { return row * depth(0) + column - begin(0); }
};

// What is known of one problem.
template <class T>
struct LinearState {
  bool finite;
  int probes;  // 1, and then one for each heavy row
  Index heavy_rows[kProbes];
  T prescale[2];
  // ∂f/∂K_ij = cross · L_ij + self · K_ij + u_i + u_j, for each side as K, with u_i = offset − (cross · l_i + self ·
  // k_i) / m₁. They are scaled so that the gradient's weights are under 1, and `unscale` undoes that.
  double cross[2], self[2], offset[2], inverse_m1;
  T unscale[2];
};

// `Part` is the type of the device's partial sums of C.
template <class T, class Part>
struct LinearWork {
  using Real = T;

  Dependence call;  // with the widest widths
  JointColumns columns;
  const Placement* placements;
  Index problems, room, parts;
  double part_unit;  // what a part is multiplied by

  LinearState<T>* states;
  T *group_means, *centres;  // (kCentreGroups, columns) and (columns) for each problem, as are the shapes below
  T* lengths;                // (2, room), of the centred rows. A heavy row's are negative
  T* probes;                 // (kProbes, columns)
  Part* sums;                // (parts, columns.area())
  T* moments[2];             // (depth, width): C's columns of each side
  T* extra_moments;          // (kExtras, kExtras)
  T* dots;                   // (columns + kProbes, 2, kProbes + 1): see `MultiplyProbes`
  T* probe_total;            // (columns): the sum of all the rows
  T* pulls;                  // (kProbes, columns): Σ u_j z_j, and then each heavy row's gradient

  LinearWork(Arena& arena, const Dependence& call, Index pack, const Placement* placements, Index problems, Index room,
             Index parts, double part_unit)
      : call(call),
        columns(call, pack),
        placements(placements),
        problems(problems),
        room(room),
        parts(parts),
        part_unit(part_unit) {
    const Index total = columns.total();
    states = arena.take<LinearState<T>>(problems);
    group_means = arena.take<T>(problems * kCentreGroups * total);
    centres = arena.take<T>(problems * total);
    lengths = arena.take<T>(problems * 2 * room);
    probes = arena.take<T>(problems * kProbes * total);
    sums = arena.take<Part>(problems * parts * columns.area());
    for (int side = 0; side < 2; ++side) moments[side] = arena.take<T>(problems * moments_area(side));
    extra_moments = arena.take<T>(problems * kExtras * kExtras);
    dots = arena.take<T>(problems * (total + kProbes) * 2 * (kProbes + 1));
    probe_total = arena.take<T>(problems * total);
    pulls = arena.take<T>(problems * kProbes * total);
  }

  FK_INLINE Index moments_area(int side) const { return columns.depth(side) * columns.width[side]; }
  FK_INLINE T* line(T* array, Index lines, Index problem, Index number) const {
    return array + (problem * lines + number) * columns.total();
  }
  FK_INLINE T* centre(Index problem) const { return line(centres, 1, problem, 0); }
  FK_INLINE T* probe(Index problem, int number) const { return line(probes, kProbes, problem, number); }
  FK_INLINE T* lengths_of(Index problem, int side) const { return lengths + (problem * 2 + side) * room; }
  FK_INLINE bool is_heavy(Index problem, Index i) const { return std::signbit(lengths_of(problem, 0)[i]); }
  FK_INLINE T* moment_row(Index problem, int side, Index row) const {
    return moments[side] + problem * moments_area(side) + (row - columns.begin(side)) * columns.width[side];
  }
  FK_INLINE T* dots_of(Index problem, Index row, int side) const {
    return dots + ((problem * (columns.total() + kProbes) + row) * 2 + side) * (kProbes + 1);
  }

  // body(a column of Z, the pack of x − centre from there), over a side of row i. Its padding is zeros.
  template <class Group, class Body>
  FK_DEVICE void each_deviation(Group group, Index problem, int side, Index i, Body body) const {
    const Placement& placed = placements[problem];
    const Index first = columns.first(side), padded = columns.width[side], width = placed.layers[side].width;
    const T* middle = centre(problem) + first;
    with_format<T>(placed.layers[side].format, [&](auto element) {
      const auto* row = placed.input<decltype(element)>(side, i);
      group.template each_pack<T>(
          padded, [&](Index k) { body(first + k, group.load(row + k, width - k) - group.load_padded(middle + k)); });
    });
  }
};

// A column's centre is the median of some groups' means. So it is near the mean, where little cancels, and a few huge
// rows can't move it. A task is one side of one group, whose rows are spread evenly.
struct AverageGroups {
  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index task) {
    const Placement& placed = work.placements[problem];
    const int side = task % 2, number = static_cast<int>(task / 2);
    const Index size = greater<Index>(1, lesser<Index>(8, placed.n / kCentreGroups)), width = placed.layers[side].width;
    T* mean = work.line(work.group_means, kCentreGroups, problem, number) + work.columns.first(side);
    with_format<T>(placed.layers[side].format, [&](auto element) {
      const auto member = [&](Index at, Index k) {
        const Index i = (at * kCentreGroups + number) * placed.n / (size * kCentreGroups);
        return group.load(placed.input<decltype(element)>(side, i) + k, width - k);
      };
      group.template each_pack<T>(work.columns.width[side], [&](Index k) {
        const auto origin = member(0, k);  // so that equal rows give exactly their value
        Packed<Group, T> sum{};
        for (Index at = 1; at < size; ++at) sum = sum + (member(at, k) - origin);
        group.store_padded(mean + k, origin + sum * (T{1} / size));
      });
    });
  }
};

// A task is 32 columns. A centre gets no digits below its own doubt, so most halves keep all of theirs beside it.
struct ChooseCentres {
  static constexpr Index kColumns = 32;

  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index task) {
    const JointColumns& columns = work.columns;
    group.each(lesser(kColumns, columns.total() - task * kColumns), [&](Index offset) {
      const Index column = task * kColumns + offset;
      if (column >= columns.extra(0) && column < columns.first(1)) return;
      const auto mean = [&](int number) { return work.line(work.group_means, kCentreGroups, problem, number)[column]; };
      const T centre = rough_median<kCentreGroups>(mean);
      const T doubt = rough_median<9>([&](int number) { return std::abs(mean(3 * number) - centre); });
      using Bits = typename Real<T>::Bits;
      const T step = bits_as<T>(bits_as<Bits>(doubt) & -(Bits{1} << Real<T>::kMantissa));
      work.centre(problem)[column] = step > 0 ? std::rint(centre / step) * step : centre;
    });
  }
};

// A task is one row.
struct MeasureRows {
  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index i) {
    if (i >= work.placements[problem].n) return;
    for (int side = 0; side < 2; ++side) {
      T scale = 1, square = 0;
      for (int attempt = 0; attempt < 2 && !(square > 0x1p-80f && square < 0x1p80f); ++attempt) {
        if (attempt) scale = square < 1 ? 0x1p70f : 0x1p-70f;  // its squares were out of range
        Packed<Group, T> sums{};
        work.each_deviation(group, problem, side, i,
                            [&](Index, auto deviation) { sums = sums + (deviation * scale) * (deviation * scale); });
        square = group.total(sums);
      }
      if (group.leads()) work.lengths_of(problem, side)[i] = square < INFINITY ? std::sqrt(square) / scale : INFINITY;
    }
  }
};

// One task for each problem. Each side has places of its own, so that neither can crowd out the other's outliers.
struct SetHeavyRowsApart {
  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index) {
    LinearState<T>& state = work.states[problem];
    const Index n = work.placements[problem].n;
    int probes = 1;
    bool finite = true;
    for (int side = 0; side < 2; ++side) {
      const T* lengths = work.lengths_of(problem, side);
      const T limit = kHeavyLength * rough_median<9>([&](int at) { return std::abs(lengths[sample_row(at, n)]); });
      T longest, longest_light;
      for (int taken = 0;; ++taken) {
        longest = longest_light = 0;
        group.each(n, [&](Index i) {
          longest = greater(longest, std::abs(lengths[i])), longest_light = greater(longest_light, lengths[i]);
        });
        longest = group.largest(longest), longest_light = group.largest(longest_light);
        if (longest_light <= limit || taken == kHeavyOfSide) break;
        const Index row = last_where(group, n, [&](Index i) { return lengths[i] == longest_light; });
        if (group.leads()) {
          state.heavy_rows[probes] = row;
          for (int both = 0; both < 2; ++both) work.lengths_of(problem, both)[row] *= -1;
        }
        group.publish();
        ++probes;
      }
      finite &= longest < INFINITY;
      // Light rows are then shorter than 2, and the heavy ones' squares stay in range.
      if (group.leads())
        state.prescale[side] = static_cast<T>(prescale_for(greater(longest_light, longest * 0x1p-50f)));
    }
    if (group.leads()) state.probes = probes, state.finite = finite;
    group.publish();
    for (int task = 2; task < 2 * probes; ++task) {
      const int side = task % 2;
      work.each_deviation(group, problem, side, state.heavy_rows[task / 2], [&](Index column, auto deviation) {
        group.store_padded(work.probe(problem, task / 2) + column, deviation * state.prescale[side]);
      });
    }
  }
};

template <class Runner, class Work>
void queue_centring(const Runner& runner, const Work& work) {
  runner.template wholes<AverageGroups>(work, work.problems, 2 * kCentreGroups);
  runner.template rows<ChooseCentres>(work, work.problems, blocks_of(work.columns.total(), ChooseCentres::kColumns));
  runner.template rows<MeasureRows>(work, work.problems, work.room);
  runner.template wholes<SetHeavyRowsApart>(work, work.problems, 1);
}

// Writes row i of Z, which is zeros for a heavy row and past the last. `put(column, pack)` returns the pack as the
// product will see it, and `put_extra(column, number)` takes one of the columns between the sides.
template <class Group, class Work, class Put, class PutExtra, class T = typename Work::Real>
FK_DEVICE void write_joint_row(Group group, const Work& work, Index problem, Index i, Put put, PutExtra put_extra) {
  if (i >= work.placements[problem].n || work.is_heavy(problem, i)) {
    return group.template each_pack<T>(work.columns.total(), [&](Index column) { put(column, Packed<Group, T>{}); });
  }
  const auto write_side = [&](int side) {
    const T prescale = work.states[problem].prescale[side];
    Packed<Group, T> squares{};
    work.each_deviation(group, problem, side, i, [&](Index column, auto deviation) {
      const auto seen = put(column, deviation * prescale);
      squares = squares + seen * seen;
    });
    return group.total(squares);
  };
  const T x_norm = write_side(0), y_norm = write_side(1);
  group.each(work.columns.between, [&](Index which) {
    const T norm = which == kNormX || which == kRestOfNormX ? x_norm : y_norm;
    const T coarse = rounded_to(kFloat16Digits, static_cast<float>(norm));
    const T number = which == kOnes ? 1 : which <= kNormY ? coarse : which < kExtras ? norm - coarse : 0;
    put_extra(work.columns.extra(static_cast<int>(which)), number);
  });
}

// Adds up the parts of C. A task is a square of one side's moments, and the last is the extras' own.
struct FoldMoments {
  static constexpr Index kSquare = 32;

  static FK_INLINE Index squares(const JointColumns& columns, int side) {
    return blocks_of(columns.depth(side), kSquare) * blocks_of(columns.width[side], kSquare);
  }
  static Index tasks(const JointColumns& columns) { return squares(columns, 0) + squares(columns, 1) + 1; }

  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index task) {
    const JointColumns& columns = work.columns;
    const auto* sums = work.sums + problem * work.parts * columns.area();
    const auto entry = [&](Index row, Index column) {
      const auto* part = sums + columns.place(lesser(row, column), greater(row, column));
      double total = *part;
      for (Index number = 1; number < work.parts; ++number) total += part[number * columns.area()];
      return total * work.part_unit;
    };
    // `value(column)`, or for a norm the sum over its two columns.
    const auto whole = [&](Index column, auto value) {
      const bool is_norm = column == columns.extra(kNormX) || column == columns.extra(kNormY);
      return value(column) + (is_norm ? value(column + kRestOfNormX - kNormX) : 0);
    };
    const int side = task >= squares(columns, 0);
    task -= side * squares(columns, 0);
    if (side && task == squares(columns, 1)) {
      return group.each(kExtras * kExtras, [&](Index at) {
        work.extra_moments[problem * kExtras * kExtras + at] =
            static_cast<T>(whole(columns.extra(0) + at / kExtras, [&](Index row) {
              return whole(columns.extra(0) + at % kExtras, [&](Index column) { return entry(row, column); });
            }));
      });
    }
    const Index across = blocks_of(columns.width[side], kSquare);
    const Index top = columns.begin(side) + task / across * kSquare, left = task % across * kSquare;
    group.each(kSquare * kSquare, [&](Index at) {
      const Index row = top + at / kSquare, k = left + at % kSquare, column = columns.first(side) + k;
      if (row >= columns.end(side) || k >= columns.width[side]) return;
      const T moment = static_cast<T>(whole(row, [&](Index piece) { return entry(piece, column); }));
      work.moment_row(problem, side, row)[k] = moment;
      if (row == columns.extra(kOnes)) work.probe(problem, 0)[column] = moment;
    });
  }
};

// A task is one row of C or, after those, one probe. Over each side's columns, it finds that row's dot product with
// each probe and, in the last place, with itself.
struct MultiplyProbes {
  template <class Group, class Work, class T = typename Work::Real>
  static FK_DEVICE void run(Group group, const Work& work, Index problem, Index row) {
    const JointColumns& columns = work.columns;
    const int probes = work.states[problem].probes, own_probe = static_cast<int>(row - columns.total());
    for (int side = 0; side < 2 && own_probe < probes; ++side) {
      if (own_probe < 0 && (row < columns.begin(side) || row >= columns.end(side))) continue;
      const T* line =
          own_probe < 0 ? work.moment_row(problem, side, row) : work.probe(problem, own_probe) + columns.first(side);
      for (int number = 0; number <= probes; ++number) {
        const T* other = number < probes ? work.probe(problem, number) + columns.first(side) : line;
        const T dot = sum_row<T>(group, line, columns.width[side],
                                 [&](auto values, Index k) { return values * group.load_padded(other + k); });
        if (group.leads()) work.dots_of(problem, row, side)[number < probes ? number : kProbes] = dot;
      }
    }
  }
};

}  // namespace fk::FK_PATH
