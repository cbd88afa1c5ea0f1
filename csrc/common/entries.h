// The entries that are the same on every device. Its file of stages, which has `run_stages`, is included first.
#pragma once

#include "common/means.h"
#include "common/resamples.h"
#include "common/tokens.h"

namespace fk::FK_PATH {

inline double summed_widths(const LayerList& layers) {
  double total = 0;
  for (Index at = 0; at < layers.count; ++at) total += layers.of[at].width;
  return total;
}

// body(a zero of the type in which this format is computed)
template <class Body>
void with_real(Format format, Body body) {
  format == Format::float64 ? body(0.0) : body(0.0f);
}

inline void choose_tokens(const TokenChoice& call, const Runtime& runtime) {
  const double elements = call.outliers > 0 ? call.samples * call.lengths[1] * summed_widths(call.targets) : 0;
  with_real(call.targets.of[0].format, [&](auto zero) {
    run_stages(
        runtime, elements, [&](Arena& arena) { return TokenWork<decltype(zero)>(arena, call); },
        [](const auto& runner, const auto& work) { queue_token_choice(runner, work); });
  });
}

inline void pool_tokens(const TokenMeans& call, const Runtime& runtime) {
  with_real(call.layers.of[0].format, [&](auto zero) {
    run_stages(
        runtime, call.samples * call.length * summed_widths(call.layers),
        [&](Arena& arena) { return MeanWork<decltype(zero)>(arena, call); },
        [](const auto& runner, const auto& work) { queue_means(runner, work); });
  });
}

inline void draw_resamples(const Resamples& call, const Runtime& runtime) {
  run_stages(
      runtime, static_cast<double>(call.n) * call.count, [&](Arena&) { return call; },
      [](const auto& runner, const Resamples& work) {
        runner.template rows<DrawResamples>(work, 1, blocks_of(work.count, DrawResamples::kTogether));
      });
}

}  // namespace fk::FK_PATH
