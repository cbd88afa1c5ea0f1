// A whole batch of head fits: Z = XWᵀ, a loss's gradient in Z, and the optimiser on each patch of Z'ᵀX as it is made.
#pragma once

#include <optional>

#include "cuda/centroids.cuh"
#include "cuda/dependence.cuh"
#include "cuda/library_fit.cuh"

namespace fk::FK_PATH {

// This block's patch, in a grid over every problem's W.
struct WeightPosition : Slice {
  Index row, column;

  FK_DEVICE WeightPosition(const Table& table, Index panels) : Slice(table.slices[block() / (panels * panels)]) {
    row = block() / panels % panels * kPatch;
    column = block() % panels * kPatch;
  }
};

template <class T>
FK_KERNEL start_weights(FK_ARGUMENT Fit<T> fit) {
  const WeightPosition patch(fit.table, fit.panels);
  const Index width = fit.width;
  each_inside(patch.row, patch.column, width, width, [&](int, int, Index i, Index k) {
    fit.weight[patch.problem * fit.weight_stride + i * width + k] = i == k;
    fit.gradient_squares[(patch.problem * width + i) * width + k] = 0;
    fit.histories[(patch.problem * width + i) * width + k] = 0;
  });
}

template <class T>
FK_KERNEL project_rows(FK_ARGUMENT Fit<T> fit) {
  const Strip strip(fit.table, fit.panels);
  const Index width = fit.width, first = strip.first_row * width, panel = strip.way * kPatch;
  const Index count = fit.z.count(strip);
  if (strip.row >= count) return;
  const auto z =
      multiply_patch(Lines<T, true>(fit.x + first, width, strip.row, count),
                     Lines<T, true>(fit.weight + strip.problem * fit.weight_stride, width, panel, width), width);
  each_inside(strip.row, panel, count, width,
              [&](int r, int c, Index i, Index k) { fit.z.rows[first + i * width + k] = z(r, c); });
}

// One step of the optimiser.
template <class T>
struct Update {
  const T* gradient;     // from the library, or null for our own product
  const Count* largest;  // of a split product's operand, which was scaled by it. Otherwise null
  T* updated;            // the same as `fit.weight`, or the next step of the history
  T* losses;             // this step's, for the first problem
  Optimiser<T> optimiser;
  int steps;
};

template <class T>
FK_LARGE_KERNEL(T)
update_weights(FK_ARGUMENT Fit<T> fit, FK_ARGUMENT Update<T> update) {
  const WeightPosition patch(fit.table, fit.panels);
  const Index width = fit.width, first = patch.first_row * width;
  const Index weights_at = patch.problem * fit.weight_stride, state_at = patch.problem * width * width;
  const auto each_element = [&](auto body) {
    each_inside(patch.row, patch.column, width, width,
                [&](int r, int c, Index i, Index k) { body(r, c, i * width + k); });
  };
  Fragment<T> gradient{}, weight{}, gradient_squares{}, histories{};
  if (!update.gradient) {
    gradient = multiply_patch(Lines<T, false>(fit.z.gradient + first, width, patch.row, width),
                              Lines<T, false>(fit.x + first, width, patch.column, width), fit.z.count(patch));
  }
  const T unit = update.largest ? SplitFit::gradient_unit(update.largest[patch.problem]) : 1;
  // All loads come before any store, which the compiler would have to assume changes them.
  each_element([&](int r, int c, Index at) {
    if (update.gradient) gradient(r, c) = update.gradient[state_at + at] * unit;
    weight(r, c) = fit.weight[weights_at + at];
    gradient_squares(r, c) = fit.gradient_squares[state_at + at];
    histories(r, c) = fit.histories[state_at + at];
  });
  each_element([&](int r, int c, Index at) {
    update.optimiser.update(gradient(r, c), weight(r, c), gradient_squares(r, c), histories(r, c));
    update.updated[weights_at + at] = weight(r, c);
    fit.gradient_squares[state_at + at] = gradient_squares(r, c);
    fit.histories[state_at + at] = histories(r, c);
  });
  if (patch.row + patch.column + thread() == 0) update.losses[patch.problem * update.steps] = fit.values[patch.problem];
}

template <class T>
void run_projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  std::optional<Pipeline<T>> mokd;
  std::optional<LibraryFit<T>> library;
  Fit<T> fit = allocate(runtime, [&](Arena& arena) {
    const Fit<T> state(arena, call, batch);
    Dependence loss = call.loss;
    loss.input[0] = state.z.rows;
    loss.gradient[0] = state.z.gradient;
    loss.result = state.values;
    if (!call.has_centroids()) mokd.emplace(arena, loss, batch, runtime);
    if (LibraryFit<T>::suits(state, batch, runtime)) library.emplace(arena, state, batch, runtime);
    return state;
  });
  const Index problems = batch.count(), strips = fit.table.total.first_strip,
              patches = problems * fit.panels * fit.panels;
  write_table(runtime, batch, fit.table);
  launch(runtime, start_weights<T>, patches, fit);
  if (library) library->start(runtime, fit);
  if (!mokd) launch(runtime, number_classes<T>, problems, fit, call.loss.labels);
  const bool copa = call.fit_loss == FitLoss::copa;
  if (copa) {
    launch(runtime, start_weights<T>, patches, fit.of_centroids());
    queue_class_sums(runtime, fit, fit.x, fit.class_sums);
  }
  for (int step = 0; step < call.steps; ++step) {
    library ? library->project(runtime, fit) : launch(runtime, project_rows<T>, strips * fit.panels, fit);
    if (copa) launch(runtime, project_rows<T>, strips * fit.panels, fit.of_centroids());
    if (mokd) {
      launch(runtime, normalise_rows<T>, strips * kRowWays, fit, fit.z);
      mokd->run(runtime);
      launch(runtime, normalise_backward<T>, strips * kRowWays, fit, fit.z, false);
    } else {
      evaluate_centroid_loss(runtime, fit, copa);
    }
    if (library) library->find_gradient(runtime, fit);
    const Index area = fit.width * fit.width;
    const Update<T> update{library ? library->weight_gradient : nullptr,
                           library ? library->largest_gradients : nullptr,
                           fit.weight + (call.history ? call.matrices() * area : 0),
                           static_cast<T*>(call.losses) + step,
                           Optimiser<T>::at(call, step),
                           call.steps};
    launch(runtime, update_weights<T>, patches, fit, update);
    if (copa) {
      const Update<T> second{nullptr, nullptr, update.updated + area, update.losses, update.optimiser, update.steps};
      launch(runtime, update_weights<T>, patches, fit.of_centroids(), second);
    }
    fit.weight = update.updated;
  }
}

}  // namespace fk::FK_PATH
