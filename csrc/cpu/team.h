// Threads: all of them on one large problem, or one each on many small ones.
#pragma once

#include <algorithm>
#include <thread>

#include "cpu/interruption.h"
#include "cpu/matrix_unit.h"
#include "cpu/slices.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fk::FK_PATH {

// How many of one member's tasks are taken. Loops use the two counts in turn, so the idle one can be cleared.
struct alignas(64) Queue {
  Index taken[2];
  Index waits;  // barriers that this member has reached
  int turn;
};

// Every member runs the same code on the same workspace, with its own copy of everything else.
struct Team {
  int rank, size;
  Queue* queues;
  Interruption* interruption;
  bool polls;  // this is the caller's own thread

  // Whether the call is being abandoned. A long task then returns early, and the next barrier throws.
  bool stopping() const {
    if (polls && interruption->poll(queues[0].waits + 1)) MatrixUnitInUse::renew();  // a signal's handler may use torch
    return interruption->barrier() != 0;
  }

  // Shares out tasks, then waits for all. No result may depend on who runs which. A member takes its own stretch
  // first, so that from loop to loop the same data stays in the same core's cache, and then helps the others.
  template <class Body>
  void each(Index count, Body body) const {
    if (size == 1) {
      for (Index task = 0; task < count && !stopping(); ++task) body(task);
      return wait();
    }
    const int turn = queues[rank].turn ^= 1;
    queues[rank].taken[1 - turn] = 0;
    for (int next = rank; next < rank + size; ++next) {
      const int owner = next % size;
      const Index first = blocks_of(count * owner, size), tasks = blocks_of(count * (owner + 1), size) - first;
      Index* taken = &queues[owner].taken[turn];
      while (tasks && __atomic_load_n(taken, __ATOMIC_RELAXED) < tasks && !stopping()) {
        const Index task = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
        if (task < tasks) body(first + task);
      }
    }
    wait();
  }

  template <class Body>
  void once(Body body) const {
    each(1, [&](Index) { body(); });
  }

  void wait() const {
    if (size > 1) {
      ++queues[rank].waits;
#pragma omp barrier
    }
    const Index stop = interruption->barrier();
    if (stop && (size == 1 || stop <= queues[rank].waits)) throw Interrupted{};
  }
};

constexpr double kLeastSharedWork = 1e6;  // multiply-adds below which waking a thread costs more than it saves
constexpr Index kMostRowsAlone = 1024;    // each lone thread keeps its own tiles

// `make(slice, arena, threads)` lays out a solver, which `solve(solver, team)` runs. `work(slice)` counts
// multiply-adds.
template <class Work, class Make, class Solve>
void run_batch(std::vector<Slice> slices, const Runtime& runtime, Work work, Make make, Solve solve) {
  double remaining = 0;
  for (const Slice& slice : slices) remaining += work(slice);
  std::stable_sort(slices.begin(), slices.end(), [&](const Slice& a, const Slice& b) { return work(a) > work(b); });
  const int threads = remaining < kLeastSharedWork ? 1 : runtime.threads;
  const Index count = slices.size();
  Index shared = 0, shared_bytes = 0, lone_bytes = 0, last_large = count - 1;
  while (last_large >= 0 && slices[last_large].n <= kMostRowsAlone) --last_large;
  for (Index at = 0; at < count; ++at) {
    const double cost = work(slices[at]);
    const bool unbalances = cost * threads > remaining && cost >= kLeastSharedWork;
    const bool share = at <= last_large || (at == shared && unbalances);
    Arena measure;
    make(slices[at], measure, share ? threads : 1);
    Index& bytes = share ? shared_bytes : lone_bytes;
    bytes = greater(bytes, measure.bytes());
    shared += share;
    remaining -= cost;
  }
  const Index loners = lesser<Index>(threads, count - shared);
  char* memory = static_cast<char*>(runtime.allocate(greater(shared_bytes, loners * lone_bytes)));
  Index next = shared, working = 0;
  std::vector<Queue> queues(threads);
  Interruption interruption(runtime.interrupted);
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FlushDenormals flush;
    const MatrixUnitInUse matrix_unit;
#ifdef _OPENMP
    const int rank = omp_get_thread_num(), size = omp_get_num_threads();
#else
    const int rank = 0, size = 1;
#endif
    const Team team{rank, size, queues.data(), &interruption, rank == 0};
    const Team alone{0, 1, queues.data(), &interruption, rank == 0};
    const auto run = [&](const Slice& slice, char* workspace, Team members) {
      Arena arena(workspace);
      auto solver = make(slice, arena, members.size);
      solve(solver, members);
      members.wait();
    };
    __atomic_fetch_add(&working, 1, __ATOMIC_RELAXED);
    try {
      for (Index at = 0; at < shared; ++at) run(slices[at], memory, team);
      for (Index at; rank < loners && (at = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;) {
        run(slices[at], memory + rank * lone_bytes, alone);
      }
    } catch (const Interrupted&) {  // the bindings raise what the signal's handler raised
    }
    __atomic_fetch_sub(&working, 1, __ATOMIC_RELAXED);
    // Only this thread can hear a signal, so it listens until the others have finished.
    while (rank == 0 && __atomic_load_n(&working, __ATOMIC_RELAXED) && !alone.stopping()) std::this_thread::yield();
  }
}

}  // namespace fk::FK_PATH
