// The state of a batch of head fits, and rows scaled to unit length.
#pragma once

#include "common/projection.h"
#include "cuda/batch.cuh"

namespace fk::FK_PATH {

template <class T>
struct UnitRows {
  T *rows, *gradient, *inverse_norms;
  const Index* counts;  // how many of each problem's rows are in use, or null for all

  static UnitRows take(Arena& arena, Index count, Index width, const Index* counts) {
    return {arena.take<T>(count * width), arena.take<T>(count * width), arena.take<T>(count), counts};
  }
  FK_DEVICE Index count(const Slice& slice) const { return counts ? counts[slice.problem] : slice.n; }
};

// The number of classes stays on the device, so each problem has room for as many as it has rows.
template <class T>
struct Fit {
  Table table;
  Index width, panels, weight_stride;
  const T* x;
  T *weight, *gradient_squares, *histories, *values;
  Index *classes, *labels, *first_of_class;  // labels number each problem's classes from zero
  UnitRows<T> z, centroids;
  T *cosines, *class_sums, *class_sizes, *class_totals;  // the last three are CoPA's
  double* row_losses;

  Fit(Arena& arena, const Projection& call, const Batch& batch)
      : table(take_table(arena, batch)),
        width(call.loss.width[0]),
        panels(blocks_of(width, kPatch)),
        weight_stride((call.history ? call.steps + 1 : 1) * call.matrices() * width * width),
        x(static_cast<const T*>(call.loss.input[0])),
        weight(static_cast<T*>(call.weight)) {
    const Index problems = table.total.problem, rows = table.total.first_row;
    const Index centroid_rows = call.has_centroids() * rows, copa_rows = (call.fit_loss == FitLoss::copa) * rows;
    gradient_squares = arena.take<T>(call.matrices() * problems * width * width);
    histories = arena.take<T>(call.matrices() * problems * width * width);
    values = arena.take<T>(problems);
    classes = arena.take<Index>(problems);
    labels = arena.take<Index>(centroid_rows);
    first_of_class = arena.take<Index>(centroid_rows);
    z = UnitRows<T>::take(arena, rows, width, nullptr);
    centroids = UnitRows<T>::take(arena, centroid_rows, width, classes);
    cosines = arena.take<T>(call.has_centroids() * table.total.first_entry);
    class_sums = arena.take<T>(copa_rows * width);
    class_sizes = arena.take<T>(copa_rows);
    class_totals = arena.take<T>(copa_rows);
    row_losses = arena.take<double>(centroid_rows);
  }

  // CoPA's second matrix, as a fit whose rows are the class sums.
  Fit of_centroids() const {
    Fit second = *this;
    second.x = class_sums;
    second.z = centroids;
    second.weight += width * width;
    second.gradient_squares += table.total.problem * width * width;
    second.histories += table.total.problem * width * width;
    return second;
  }
};

template <class T>
FK_KERNEL normalise_rows(FK_ARGUMENT Fit<T> fit, FK_ARGUMENT UnitRows<T> unit) {
  const Strip strip(fit.table, kRowWays);
  const Index i = strip.first_row + strip.warp_row(), width = strip.warp_row() < unit.count(strip) ? fit.width : 0;
  T squares = 0;
  for (Index k = lane(); k < width; k += kWarp) squares += unit.rows[i * width + k] * unit.rows[i * width + k];
  const T scale = inverse_norm(sum_lanes(squares));
  for (Index k = lane(); k < width; k += kWarp) unit.rows[i * width + k] *= scale;
  if (width && lane() == 0) unit.inverse_norms[i] = scale;
}

// The gradient back through `normalise_rows`, plus that of the row's centroid if asked.
template <class T>
FK_KERNEL normalise_backward(FK_ARGUMENT Fit<T> fit, FK_ARGUMENT UnitRows<T> unit, bool add_centroid) {
  const Strip strip(fit.table, kRowWays);
  const Index i = strip.first_row + strip.warp_row(), width = strip.warp_row() < unit.count(strip) ? fit.width : 0;
  T along = 0;
  for (Index k = lane(); k < width; k += kWarp) along += unit.rows[i * width + k] * unit.gradient[i * width + k];
  along = sum_lanes(along);
  for (Index k = lane(); k < width; k += kWarp) {
    const T extra = add_centroid ? fit.centroids.gradient[(strip.first_row + fit.labels[i]) * width + k] : T{0};
    T& gradient = unit.gradient[i * width + k];
    gradient = (gradient - along * unit.rows[i * width + k]) * unit.inverse_norms[i] + extra;
  }
}

}  // namespace fk::FK_PATH
