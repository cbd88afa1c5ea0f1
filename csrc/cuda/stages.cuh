// Runs the stages of common/stages.h, with a warp or a block for each task.
#pragma once

#include "common/stages.h"
#include "cuda/input.cuh"

namespace fk::FK_PATH {

#define FK_PACK_OPERATOR(op)                                            \
  template <class T>                                                    \
  FK_DEVICE Columns<T> operator op(Columns<T> a, Columns<T> b) {        \
    FK_UNROLL(kColumnPack)                                              \
    for (int c = 0; c < kColumnPack; ++c) a.at[c] = a.at[c] op b.at[c]; \
    return a;                                                           \
  }
FK_PACK_OPERATOR(+)
FK_PACK_OPERATOR(-)
FK_PACK_OPERATOR(*)

template <class T>
FK_DEVICE Columns<T> operator*(Columns<T> pack, T factor) {
#pragma unroll
  for (T& value : pack.at) value *= factor;
  return pack;
}

// kSize threads that share a task.
template <int kSize>
struct Threads {
  template <class T>
  using Packed = Columns<T>;

  template <class Body>
  FK_DEVICE void each(Index count, Body body) const {
    for (Index i = thread() % kSize; i < count; i += kSize) body(i);
  }
  template <class T, class Body>
  FK_DEVICE void each_pack(Index width, Body body) const {
#pragma unroll 1
    for (Index k = thread() % kSize * kColumnPack; k < width; k += kSize * kColumnPack) body(k);
  }

  template <class Element>
  FK_DEVICE auto load(const Element* from, Index count) const {
    using T = decltype(widened(Element{}));
    const Input<T, Element> row{from, nullptr, nullptr, 1, count, 1};
    return is_whole(from, count) ? row.template columns<true>(0, 0) : row.template columns<false>(0, 0);
  }
  template <class Element, class T>
  FK_DEVICE void store(Element* to, Columns<T> pack, Index count) const {
    is_whole(to, count) ? store_columns<true>(to, pack, count) : store_columns<false>(to, pack, count);
  }
  template <class T>
  FK_DEVICE Columns<T> load_padded(const T* from) const {
    return Columns<T>::from(from);
  }
  template <class T>
  FK_DEVICE void store_padded(T* to, Columns<T> pack) const {
    pack.store(to);
  }

  template <class T>
  FK_DEVICE T total(Columns<T> pack) const {
    const T* at = pack.at;
    return sum(((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7])));
  }
  template <class Number>
  FK_DEVICE Number sum(Number value) const {
    return join<Add>(value);
  }
  template <class Number>
  FK_DEVICE Number largest(Number value) const {
    return join<Larger>(value);
  }
  FK_DEVICE bool leads() const { return thread() % kSize == 0; }
  FK_DEVICE void publish() const { kSize == kWarp ? __syncwarp() : __syncthreads(); }

 private:
  static FK_DEVICE bool is_whole(const void* first, Index count) {
    return count >= kColumnPack && reinterpret_cast<std::uintptr_t>(first) % 16 == 0;
  }

  template <class Join, class Number>
  static FK_DEVICE Number join(Number value) {
    if constexpr (kSize == kWarp) return join_lanes<Join>(value);
    if constexpr (kSize != kWarp) return join_block<Join>(value);
  }
};

// The grid has the problems along y.
template <class Stage, class Work>
FK_KERNEL by_warps(FK_ARGUMENT Work work, Index tasks) {
  const Index task = block() * kWarps + warp();
  if (task < tasks) Stage::run(Threads<kWarp>{}, work, blockIdx.y, task);
}

template <class Stage, class Work>
FK_LONE_KERNEL by_blocks(FK_ARGUMENT Work work) {
  Stage::run(Threads<kThreads>{}, work, blockIdx.y, block());
}

struct Runner {
  const Runtime& runtime;

  template <class Stage, class Work>
  void rows(const Work& work, Index problems, Index tasks) const {
    launch(runtime, by_warps<Stage, Work>, {blocks_of(tasks, kWarps), problems}, work, tasks);
  }
  template <class Stage, class Work>
  void wholes(const Work& work, Index problems, Index tasks) const {
    launch(runtime, by_blocks<Stage, Work>, {tasks, problems}, work);
  }
};

// queue(runner, make(arena)). A CPU uses the second argument to choose its threads.
template <class Make, class Queue>
void run_stages(const Runtime& runtime, double, Make make, Queue queue) {
  check(cudaSetDevice(runtime.device));
  queue(Runner{runtime}, allocate(runtime, make));
}

}  // namespace fk::FK_PATH
