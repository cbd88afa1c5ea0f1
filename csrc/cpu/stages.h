// Runs the stages of common/stages.h on a team of threads.
#pragma once

#include "common/stages.h"
#include "cpu/halves.h"
#include "cpu/team.h"

namespace fk::FK_PATH {

// The Group of common/statistics.h and common/stages.h.
struct OneThread {
  template <class T>
  using Packed = Vector<T>;

  template <class Body>
  FK_INLINE void each(Index count, Body body) const {
    for (Index i = 0; i < count; ++i) body(i);
  }
  template <class T, class Body>
  FK_INLINE void each_pack(Index width, Body body) const {
    for (Index k = 0; k < width; k += kLanes<T>) body(k);
  }

  template <class Element>
  FK_INLINE auto load(const Element* from, Index count) const {
    return FK_PATH::load(from, count);
  }
  template <class Element, class V>
  FK_INLINE void store(Element* to, V pack, Index count) const {
    FK_PATH::store(to, pack, count);
  }
  template <class T>
  FK_INLINE Vector<T> load_padded(const T* from) const {
    return FK_PATH::load(from);
  }
  template <class T>
  FK_INLINE void store_padded(T* to, Vector<T> pack) const {
    FK_PATH::store(to, pack);
  }

  template <class V>
  FK_INLINE auto total(V pack) const {
    return sum_lanes<std::decay_t<decltype(pack[0])>>(pack);
  }
  template <class Number>
  Number sum(Number value) const {
    return value;
  }
  template <class Number>
  Number largest(Number value) const {
    return value;
  }
  bool leads() const { return true; }
  void publish() const {}
};

struct Runner {
  Team team;

  template <class Stage, class Work>
  void wholes(const Work& work, Index problems, Index tasks, Index at_once = 1) const {
    const Index runs = blocks_of(tasks, at_once);
    team.each(problems * runs, [&](Index run) {
      for (Index task = run % runs * at_once; task < lesser(tasks, (run % runs + 1) * at_once); ++task) {
        Stage::run(OneThread{}, work, run / runs, task);
      }
    });
  }

  // Small tasks are shared out in runs, but every thread still gets several.
  template <class Stage, class Work>
  void rows(const Work& work, Index problems, Index tasks) const {
    wholes<Stage>(work, problems, tasks, std::clamp<Index>(problems * tasks / (8 * team.size), 1, 64));
  }
};

// queue(runner, make(arena)), by all threads if there are enough `elements` to read.
template <class Make, class Queue>
void run_stages(const Runtime& runtime, double elements, Make make, Queue queue) {
  constexpr double kWorkOfElement = 8;
  run_batch(
      {Slice{}}, runtime, [&](const Slice&) { return kWorkOfElement * elements; },
      [&](const Slice&, Arena& arena, int) { return make(arena); },
      [&](const auto& work, Team team) { queue(Runner{team}, work); });
}

}  // namespace fk::FK_PATH
