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

// A warp for each class, and each panel of columns along y. It looks for its rows 32 at a time.
constexpr int kSummedColumns = kQuad * kWarp;

template <class T>
FK_KERNEL sum_classes(FK_ARGUMENT Fit<T> fit, const T* rows, T* sums) {
  const Strip strip(fit.table, kRowWays);
  const Index label = strip.warp_row(), width = fit.width, first = Index{blockIdx.y} * kSummedColumns + lane();
  if (label >= fit.classes[strip.problem]) return;
  Quad<T> sum{};
  for (Index start = strip.first_row, end = start + strip.n; start < end; start += kWarp) {
    const bool is_member = start + lane() < end && fit.labels[start + lane()] == label;
    for (unsigned members = __ballot_sync(kWholeWarp, is_member); members; members &= members - 1) {
      const T* row = rows + (start + __ffs(members) - 1) * width;
#pragma unroll
      for (int c = 0; c < kQuad; ++c) sum.at[c] += first + c * kWarp < width ? row[first + c * kWarp] : T{0};
    }
  }
#pragma unroll
  for (int c = 0; c < kQuad; ++c) {
    if (first + c * kWarp < width) sums[(strip.first_row + label) * width + first + c * kWarp] = sum.at[c];
  }
}

template <class T>
void queue_class_sums(const Runtime& runtime, const Fit<T>& fit, const T* rows, T* sums) {
  launch(runtime, sum_classes<T>, {fit.table.total.first_strip * kRowWays, blocks_of(fit.width, kSummedColumns)}, fit,
         rows, sums);
}

// A strip's cosines, or CoPA's exponentials of them.
template <bool kCopa, class T>
FK_DEVICE void find_cosines(const Fit<T>& fit, const Strip& strip) {
  const Index width = fit.width, classes = fit.classes[strip.problem];
  T* cosines = fit.cosines + strip.first_entry;
  for (int column = 0; column < classes; column += kPatch) {
    const auto patch =
        multiply_patch(Lines<T, true>(fit.z.rows + strip.first_row * width, width, strip.row, strip.n),
                       Lines<T, true>(fit.centroids.rows + strip.first_row * width, width, column, classes), width);
    each_inside(strip.row, column, strip.n, classes, [&](int r, int c, Index i, Index j) {
      cosines[i * classes + j] = kCopa ? copa_exponential(patch(r, c)) : patch(r, c);
    });
  }
}

// A strip's cosines, and then in their place the cross-entropy's derivatives.
template <class T>
FK_LARGE_KERNEL(T)
score_rows(FK_ARGUMENT Fit<T> fit) {
  const Strip strip(fit.table, 1);
  const Index classes = fit.classes[strip.problem];
  T* cosines = fit.cosines + strip.first_entry;
  find_cosines<false>(fit, strip);
  __syncthreads();
  const Index i = strip.row + thread();
  if (thread() >= kPatch || i >= strip.n) return;
  fit.row_losses[strip.first_row + i] = centroid_loss<T>([&](Index c) -> T& { return cosines[i * classes + c]; },
                                                         classes, fit.labels[strip.first_row + i], strip.n);
}

template <class T>
FK_KERNEL exponentiate_cosines(FK_ARGUMENT Fit<T> fit) {
  find_cosines<true>(fit, Strip(fit.table, 1));
}

// A warp for each class.
template <class T>
FK_KERNEL total_classes(FK_ARGUMENT Fit<T> fit) {
  const Strip strip(fit.table, kRowWays);
  const Index label = strip.warp_row(), classes = fit.classes[strip.problem], rows = label < classes ? strip.n : 0;
  T total = 0, size = 0;
  for (Index i = lane(); i < rows; i += kWarp) {
    total += fit.cosines[strip.first_entry + i * classes + label];
    size += fit.labels[strip.first_row + i] == label;
  }
  total = sum_lanes(total);
  size = sum_lanes(size);
  if (!rows || lane()) return;
  fit.class_totals[strip.first_row + label] = total;
  fit.class_sizes[strip.first_row + label] = size;
}

template <class T>
FK_KERNEL score_copa_rows(FK_ARGUMENT Fit<T> fit) {
  const Strip strip(fit.table, 1);
  const Index classes = fit.classes[strip.problem], i = strip.row + thread(), first = strip.first_row;
  if (thread() >= kPatch || i >= strip.n) return;
  T* row = fit.cosines + strip.first_entry + i * classes;
  fit.row_losses[first + i] = copa_loss<T>([&](Index c) -> T& { return row[c]; }, fit.class_sizes + first,
                                           fit.class_totals + first, classes, fit.labels[first + i], strip.n);
}

// One patch of the gradient in the unit rows and, where the strip reaches the classes, in the unit centroids.
template <class T>
FK_KERNEL spread_scores(FK_ARGUMENT Fit<T> fit) {
  const Strip strip(fit.table, fit.panels);
  const Index width = fit.width, classes = fit.classes[strip.problem], panel = strip.way * kPatch;
  const Index first = strip.first_row * width;
  const T* scores = fit.cosines + strip.first_entry;
  const auto to_rows = multiply_patch(Lines<T, true>(scores, classes, strip.row, strip.n),
                                      Lines<T, false>(fit.centroids.rows + first, width, panel, width), classes);
  each_inside(strip.row, panel, strip.n, width,
              [&](int r, int c, Index i, Index k) { fit.z.gradient[first + i * width + k] = to_rows(r, c); });
  if (strip.row >= classes) return;
  const auto to_centroids = multiply_patch(Lines<T, false>(scores, classes, strip.row, classes),
                                           Lines<T, false>(fit.z.rows + first, width, panel, width), strip.n);
  each_inside(strip.row, panel, classes, width, [&](int r, int c, Index i, Index k) {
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
  const Index strips = fit.table.total.first_strip;
  if (!copa) queue_class_sums(runtime, fit, fit.z.rows, fit.centroids.rows);
  launch(runtime, normalise_rows<T>, strips * kRowWays, fit, fit.z);
  launch(runtime, normalise_rows<T>, strips * kRowWays, fit, fit.centroids);
  if (copa) {
    launch(runtime, exponentiate_cosines<T>, strips, fit);
    launch(runtime, total_classes<T>, strips * kRowWays, fit);
    launch(runtime, score_copa_rows<T>, strips, fit);
  } else {
    launch(runtime, score_rows<T>, strips, fit);
  }
  launch(runtime, sum_losses<T>, fit.table.total.problem, fit);
  launch(runtime, spread_scores<T>, strips * fit.panels, fit);
  launch(runtime, normalise_backward<T>, strips * kRowWays, fit, fit.centroids, false);
  launch(runtime, normalise_backward<T>, strips * kRowWays, fit, fit.z, !copa);
}

}  // namespace fk::FK_PATH
