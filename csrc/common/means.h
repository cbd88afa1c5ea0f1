// Each sample's mean over its flagged tokens, and that mean's gradient.
//
// Tokens go in short runs, which fills a GPU with few samples, and keeps every float sum short.
#pragma once

#include "common/stages.h"

namespace fk::FK_PATH {

template <class T>
struct MeanWork : TokenMeans {
  static constexpr Index kRun = 16;

  Index runs, widest;
  T* run_sums;  // (layers, samples, runs, widest)

  MeanWork(Arena& arena, const TokenMeans& call)
      : TokenMeans(call),
        runs(blocks_of(length, kRun)),
        widest(padded_width(layers)),
        run_sums(arena.take<T>(backward ? 0 : layers.count * samples * runs * widest)) {}

  FK_INLINE const bool* flags_of(Index layer, Index sample) const {
    return flags + (layer * samples + sample) * length;
  }
  FK_INLINE T* sums_of(Index layer, Index sample, Index run) const {
    return run_sums + ((layer * samples + sample) * runs + run) * widest;
  }

  // Of each of a sample's tokens in its mean.
  template <class Group>
  FK_DEVICE T share(Group group, Index layer, Index sample) const {
    const bool* own = flags_of(layer, sample);
    return T{1} / greater<Index>(1, count_where(group, length, [&](Index token) { return own[token]; }));
  }
};

// A task is one run of one sample.
struct SumRuns {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const MeanWork<T>& work, Index number, Index task) {
    const Layer& layer = work.layers.of[number];
    const Index sample = task / work.runs, first = task % work.runs * work.kRun, width = layer.width;
    const bool* flags = work.flags_of(number, sample);
    T* sums = work.sums_of(number, sample, task % work.runs);
    group.template each_pack<T>(width, [&](Index k) { group.store_padded(sums + k, Packed<Group, T>{}); });
    with_format<T>(layer.format, [&](auto element) {
      for (Index token = first; token < lesser(work.length, first + work.kRun); ++token) {
        const auto* row = static_cast<const decltype(element)*>(layer.input) + (sample * work.length + token) * width;
        group.template each_pack<T>(flags[token] ? width : 0, [&](Index k) {
          group.store_padded(sums + k, group.load_padded(sums + k) + group.load(row + k, width - k));
        });
      }
    });
  }
};

// A task is one sample.
struct JoinRuns {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const MeanWork<T>& work, Index number, Index sample) {
    const Layer& layer = work.layers.of[number];
    const T share = work.share(group, number, sample);
    group.template each_pack<T>(layer.width, [&](Index k) {
      Packed<Group, T> total{};
      FK_UNROLL(4)
      for (Index run = 0; run < work.runs; ++run)
        total = total + group.load_padded(work.sums_of(number, sample, run) + k);
      group.store(static_cast<T*>(layer.output) + sample * layer.width + k, total * share, layer.width - k);
    });
  }
};

// A task is one run of one sample.
struct SpreadMeans {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const MeanWork<T>& work, Index number, Index task) {
    const Layer& layer = work.layers.of[number];
    const Index sample = task / work.runs, first = task % work.runs * work.kRun, width = layer.width;
    const T share = work.share(group, number, sample), *cotangent = static_cast<const T*>(layer.input) + sample * width;
    with_gradient_format<T>(layer.format, [&](auto element) {
      for (Index token = first; token < lesser(work.length, first + work.kRun); ++token) {
        auto* row = static_cast<decltype(element)*>(layer.output) + (sample * work.length + token) * width;
        const bool is_flagged = work.flags_of(number, sample)[token];
        group.template each_pack<T>(width, [&](Index k) {
          group.store(row + k, is_flagged ? group.load(cotangent + k, width - k) * share : Packed<Group, T>{},
                      width - k);
        });
      }
    });
  }
};

template <class Runner, class T>
void queue_means(const Runner& runner, const MeanWork<T>& work) {
  if (work.backward) return runner.template rows<SpreadMeans>(work, work.layers.count, work.samples * work.runs);
  runner.template rows<SumRuns>(work, work.layers.count, work.samples * work.runs);
  runner.template wholes<JoinRuns>(work, work.layers.count, work.samples);
}

}  // namespace fk::FK_PATH
