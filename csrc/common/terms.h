// A term is one problem at one scale: its two kernel functions, its row sums and its gradient's coefficients.
#pragma once

#include "common/radial.h"

namespace fk::FK_PATH {

// What the first stages learn of one side. Rows are centred and multiplied by `prescale`, a power of two
// that keeps their squares in range; the other fields are in those units.
struct Spread {
  double prescale = 1;
  double mean_norm = 0, mean_square_norm = 0;  // of the rows' squared norms
  double typical = 0;                          // an entry of the tiles that is no outlier
  double median = 0;                           // 0 where no distance is positive
  bool finite = true;
};

FK_INLINE double prescale_for(double largest_deviation) {
  if (!(largest_deviation > 0 && largest_deviation < INFINITY)) return 1;
  return ldexp(1.0, lesser(greater(-ilogb(largest_deviation), -126), 126));
}

template <class T>
struct Term {
  Radial<T> radial[2];
  double unit[2];       // the true kernel is unit · K' plus a constant
  double noise[2];      // how far rounding in D moves an entry of K'
  double label_slope;   // ∂ log unit / ∂ log s, for labels
  bool finite, silent;  // silent: one of the centred kernels is zero
  double value, variance;
  double value_by_label_unit;  // ∂f / ∂ log unit[1]
  double total[2], hsic;       // Σa and Σb, and HSIC(K', L')
  T cross, self[2];            // α and β of `entry_gradient`
};

// Double sums per row. Sweeps fill several parts, which the statistics fold into the first in a fixed order.
enum Sum { kSumX, kSumY, kSumCross, kSquaresX, kSquaresY, kProductX, kProductY, kSums };
// Vectors per row that sweeps read: a and b, u for each side, and e.
enum RowVector { kRowX, kRowY, kOffsetX, kOffsetY, kInfluence, kRowVectors };

template <class T>
struct TermRows {
  double* sums;
  T* vectors;
  Index stride, part_stride;
  int parts;

  FK_INLINE double* sum(int which, Index part = 0) const { return sums + part * part_stride + which * stride; }
  FK_INLINE T* vector(int which) const { return vectors + which * stride; }

  FK_INLINE double fold(int which, Index row) const {
    double total = 0;
    for (int part = 0; part < parts; ++part) total += sum(which, part)[row];
    return total;
  }
};

template <class T>
FK_INLINE Term<T> make_term(const Dependence& call, Index problem, int number, Index n, const Spread* spreads) {
  const Options& options = call.options;
  Term<T> term{};
  term.finite = true;
  for (int side = 0; side < 2; ++side) {
    double scale = options.scales[number] * (options.median[side] ? 1 : options.base[side]);
    if (call.factors) scale *= static_cast<const T*>(call.factors)[(problem * options.terms + number) * 2 + side];
    term.finite = term.finite && scale > 0 && scale < INFINITY;
    if (!call.input[side]) {
      const double u = options.median[side] ? 1 / scale : 2 / scale;  // classes are at D = 2, their median
      const auto drop = drop_from_one(options.kernel, u);
      const bool linear = options.kernel == Kernel::linear;
      term.radial[side] = {0, 0, 1, 0};
      term.unit[side] = linear ? 1 : drop.value;
      term.label_slope = linear || !(drop.slope * drop.value > 0) ? 0 : -u * drop.slope / drop.value;
      continue;
    }
    const Spread& spread = spreads[side];
    const double square = spread.prescale * spread.prescale;
    term.finite = term.finite && spread.finite;
    if (options.kernel == Kernel::linear) {
      const T gain = static_cast<T>(spread.mean_norm > 0 ? 1 / spread.mean_norm : 1);
      term.radial[side] = {0, static_cast<T>(spread.typical), gain, -gain / 2};
      term.unit[side] = 1 / (gain * square);
      // Rounding moves an entry by ε |x_i| |x_j|. Its mean square is taken over i ≠ j, so one huge row counts once.
      const double products = (n * spread.mean_norm * spread.mean_norm - spread.mean_square_norm) / (n - 1);
      term.noise[side] = 8.0 * Real<T>::kEpsilon * gain * sqrt(greater(products, 0.0));
    } else {
      const double s = scale * (options.median[side] && spread.median > 0 ? spread.median : square);
      const double u = lesser(spread.typical / s, static_cast<double>(Real<T>::kHuge));
      term.radial[side] = radial_for<T>(options.kernel, s, spread.typical, 2 * spread.mean_norm);
      term.unit[side] = 1.0 / term.radial[side].gain;
      // Rounding moves D by ε times the two squared norms. An outlier inflates their mean, hence the limit.
      const double norms = lesser(2 * spread.mean_norm / s, 16 * u);
      term.noise[side] = 8.0 * Real<T>::kEpsilon * norms * drop_from_one(options.kernel, u).slope / term.unit[side];
    }
  }
  return term;
}

template <class T>
FK_INLINE bool all_finite(const Term<T>* terms, int count) {
  for (int number = 0; number < count; ++number) {
    if (!terms[number].finite) return false;
  }
  return true;
}

// K' on the diagonal, which sweeps leave out.
template <class T>
FK_INLINE double diagonal_entry(const Dependence& call, const Term<T>& term, int side, const T* norms, Index row) {
  const bool gram = call.input[side] && call.options.kernel == Kernel::linear;
  return ((gram ? norms[row] : 1.0) - static_cast<double>(term.radial[side].shift)) * term.radial[side].gain;
}

}  // namespace fk::FK_PATH
