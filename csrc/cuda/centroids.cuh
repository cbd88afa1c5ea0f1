// Losses on the cosines of rows to class centroids. A sum of rows has its mean's direction, and stands for it.
#pragma once

#include "cuda/fit.cuh"

namespace fk::FK_PATH {

// Classes are numbered in the order of their first rows.
template <class T>
FK_KERNEL number_classes(FK_ARGUMENT Fit<T> fit, const Index* all_labels) {
  const Slice slice = fit.table.slices[block()];
  const Index* given = all_labels + slice.first_row;
  Index* first = fit.first_of_class + slice.first_row;
  const WholeBlock group;
  double founders = 0;
  group.each(slice.n, [&](Index i) {
    Index j = 0;
    while (given[j] != given[i]) ++j;
    first[i] = j;
    founders += j == i;
  });
  const double classes = group.sum(founders);  // its barriers also publish `first`
  if (group.leads()) fit.classes[slice.problem] = static_cast<Index>(classes);
  group.each(slice.n, [&](Index i) {
    Index earlier = 0;
    for (Index j = 0; j < first[i]; ++j) earlier += first[j] == j;
    fit.labels[slice.first_row + i] = earlier;
  });
}

// A warp for each class.
template <class T>
FK_KERNEL sum_classes(FK_ARGUMENT Fit<T> fit, const T* rows, T* sums) {
  const Band band(fit.table, kRowWays);
  const Index label = band.warp_row(), width = fit.width;
  if (label >= fit.classes[band.problem]) return;
  T* sum = sums + (band.first_row + label) * width;
  for (Index k = lane(); k < width; k += kWarp) sum[k] = 0;
  for (Index i = band.first_row; i < band.first_row + band.n; ++i) {
    if (fit.labels[i] != label) continue;
    for (Index k = lane(); k < width; k += kWarp) sum[k] += rows[i * width + k];
  }
}

// A band's cosines, or CoPA's exponentials of them.
template <bool kCopa, class T>
FK_DEVICE void find_cosines(const Fit<T>& fit, const Band& band) {
  const Index width = fit.width, classes = fit.classes[band.problem];
  T* cosines = fit.cosines + band.first_entry;
  for (Index column = 0; column < classes; column += kTile) {
    const auto tile =
        multiply_tile(Lines<T, true>(fit.z.rows + band.first_row * width, width, band.row, band.n),
                      Lines<T, true>(fit.centroids.rows + band.first_row * width, width, column, classes), width);
    each_inside(band.row, column, band.n, classes, [&](int r, int c, Index i, Index j) {
      cosines[i * classes + j] = kCopa ? copa_exponential(tile(r, c)) : tile(r, c);
    });
  }
}

// A band's cosines, and then in their place the cross-entropy's derivatives.
template <class T>
FK_KERNEL score_rows(FK_ARGUMENT Fit<T> fit) {
  const Band band(fit.table, 1);
  const Index classes = fit.classes[band.problem];
  T* cosines = fit.cosines + band.first_entry;
  find_cosines<false>(fit, band);
  __syncthreads();
  const Index i = band.row + thread();
  if (thread() >= kTile || i >= band.n) return;
  fit.row_losses[band.first_row + i] = centroid_loss<T>([&](Index c) -> T& { return cosines[i * classes + c]; },
                                                        classes, fit.labels[band.first_row + i], band.n);
}

template <class T>
FK_KERNEL exponentiate_cosines(FK_ARGUMENT Fit<T> fit) {
  find_cosines<true>(fit, Band(fit.table, 1));
}

// A warp for each class.
template <class T>
FK_KERNEL total_classes(FK_ARGUMENT Fit<T> fit) {
  const Band band(fit.table, kRowWays);
  const Index label = band.warp_row(), classes = fit.classes[band.problem], rows = label < classes ? band.n : 0;
  T total = 0, size = 0;
  for (Index i = lane(); i < rows; i += kWarp) {
    total += fit.cosines[band.first_entry + i * classes + label];
    size += fit.labels[band.first_row + i] == label;
  }
  total = sum_lanes(total);
  size = sum_lanes(size);
  if (!rows || lane()) return;
  fit.class_totals[band.first_row + label] = total;
  fit.class_sizes[band.first_row + label] = size;
}

template <class T>
FK_KERNEL score_copa_rows(FK_ARGUMENT Fit<T> fit) {
  const Band band(fit.table, 1);
  const Index classes = fit.classes[band.problem], i = band.row + thread(), first = band.first_row;
  if (thread() >= kTile || i >= band.n) return;
  T* row = fit.cosines + band.first_entry + i * classes;
  fit.row_losses[first + i] = copa_loss<T>([&](Index c) -> T& { return row[c]; }, fit.class_sizes + first,
                                           fit.class_totals + first, classes, fit.labels[first + i], band.n);
}

// One tile of the gradient in the unit rows and, where the band reaches the classes, in the unit centroids.
template <class T>
FK_KERNEL spread_scores(FK_ARGUMENT Fit<T> fit) {
  const Band band(fit.table, fit.panels);
  const Index width = fit.width, classes = fit.classes[band.problem], panel = band.way * kTile;
  const Index first = band.first_row * width;
  const T* scores = fit.cosines + band.first_entry;
  const auto to_rows = multiply_tile(Lines<T, true>(scores, classes, band.row, band.n),
                                     Lines<T, false>(fit.centroids.rows + first, width, panel, width), classes);
  each_inside(band.row, panel, band.n, width,
              [&](int r, int c, Index i, Index k) { fit.z.gradient[first + i * width + k] = to_rows(r, c); });
  if (band.row >= classes) return;
  const auto to_centroids = multiply_tile(Lines<T, false>(scores, classes, band.row, classes),
                                          Lines<T, false>(fit.z.rows + first, width, panel, width), band.n);
  each_inside(band.row, panel, classes, width, [&](int r, int c, Index i, Index k) {
    fit.centroids.gradient[first + i * width + k] = to_centroids(r, c);
  });
}

template <class T>
FK_KERNEL sum_losses(FK_ARGUMENT Fit<T> fit) {
  const Slice slice = fit.table.slices[block()];
  double part = 0;
  WholeBlock{}.each(slice.n, [&](Index i) { part += fit.row_losses[slice.first_row + i]; });
  const double total = WholeBlock{}.sum(part);
  if (thread() == 0) fit.values[slice.problem] = static_cast<T>(total);
}

// CoPA's centroids are the caller's to fill. The others are those of z, so their gradient goes on to it.
template <class T>
void evaluate_centroid_loss(const Runtime& runtime, const Fit<T>& fit, bool copa) {
  const Index bands = fit.table.total.first_band;
  if (!copa)
    launch(runtime, sum_classes<T>, bands * kRowWays, fit, static_cast<const T*>(fit.z.rows), fit.centroids.rows);
  launch(runtime, normalise_rows<T>, bands * kRowWays, fit, fit.z);
  launch(runtime, normalise_rows<T>, bands * kRowWays, fit, fit.centroids);
  if (copa) {
    launch(runtime, exponentiate_cosines<T>, bands, fit);
    launch(runtime, total_classes<T>, bands * kRowWays, fit);
    launch(runtime, score_copa_rows<T>, bands, fit);
  } else {
    launch(runtime, score_rows<T>, bands, fit);
  }
  launch(runtime, sum_losses<T>, fit.table.total.problem, fit);
  launch(runtime, spread_scores<T>, bands * fit.panels, fit);
  launch(runtime, normalise_backward<T>, bands * kRowWays, fit, fit.centroids, false);
  launch(runtime, normalise_backward<T>, bands * kRowWays, fit, fit.z, !copa);
}

}  // namespace fk::FK_PATH
