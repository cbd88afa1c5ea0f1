// The Python face of a native module. Arrays arrive as addresses, with 0 for none.
//
// Every argument is named and has no default, so one that is left out or misspelt is a TypeError.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <exception>
#include <stdexcept>

#include "common/problem.h"

// Each build of an entry file defines its own.
#define FK_DECLARE_ENTRIES(path) \
  namespace fk::path {           \
  extern const Entries entries;  \
  }

namespace fk {

namespace py = pybind11;
using namespace pybind11::literals;

constexpr int kInterfaceVersion = 6;  // equals fastkernels._native.engine.INTERFACE_VERSION

using Address = std::uintptr_t;
using LayerVector = std::vector<Layer>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// What calls of one shape and with one set of options share.
struct Plan {
  Options options;
  Batch batch;

  // A side is one Layer that holds every problem's rows, or one for each problem. An empty y is labels, or is absent.
  Dependence call_on(const LayerVector& x, const LayerVector& y) const {
    const bool is_listed = x.size() > 1;
    if (x.empty() || (is_listed && static_cast<Index>(x.size()) != batch.count()) ||
        (!y.empty() && y.size() != x.size())) {
      throw std::invalid_argument("x and y: expected one layer each, or one for each problem");
    }
    Dependence call{};
    call.options = options;
    for (int side = 0; side < (y.empty() ? 1 : 2); ++side) {
      const LayerVector& layers = side ? y : x;
      call.set_side(side, layers[0]);
      call.layers[side] = is_listed ? layers.data() : nullptr;
    }
    return call;
  }
};

// The kernels that serve a call, and what it may borrow. `host` is a fastkernels._native.engine.Host.
struct Machine {
  const Entries* entries;
  Runtime runtime;
  py::object host;

  // body(the Runtime), without Python's lock.
  template <class Body>
  void run(Body body) const {
    Runtime lent = runtime;
    std::exception_ptr raised;  // by a signal's handler, as for Ctrl-C
    lent.allocate = [this](std::size_t bytes) {
      py::gil_scoped_acquire lock;
      return at(host.attr("allocate")(bytes).cast<Address>());
    };
    lent.interrupted = [&](double done) {
      py::gil_scoped_acquire lock;
      try {
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        host.attr("report")(done);
      } catch (...) {
        raised = std::current_exception();
      }
      return raised != nullptr;
    };
    {
      py::gil_scoped_release unlock;
      body(lent);
    }
    if (raised) std::rethrow_exception(raised);
  }

  void run(const Dependence& call, const Plan& plan) const {
    if (plan.batch.count()) run([&](const Runtime& lent) { entries->dependence(call, plan.batch, lent); });
  }
};

// Types are local to a module, since a process loads several modules that have them.
template <class Enum>
void define_enum(py::module_& module, const char* name, std::initializer_list<std::pair<const char*, Enum>> members) {
  py::enum_<Enum> defined(module, name, py::module_local());
  for (const auto& [member, value] : members) defined.value(member, value);
}

#define FK_MEMBER(Enum, name) {#name, Enum::name}

inline void define_types(py::module_& module) {
  define_enum<Format>(module, "Format",
                      {FK_MEMBER(Format, float32), FK_MEMBER(Format, float64), FK_MEMBER(Format, bfloat16),
                       FK_MEMBER(Format, float16)});
  define_enum<Kernel>(module, "Kernel",
                      {FK_MEMBER(Kernel, rbf), FK_MEMBER(Kernel, imq), FK_MEMBER(Kernel, linear),
                       FK_MEMBER(Kernel, polynomial), FK_MEMBER(Kernel, energy)});
  define_enum<Statistic>(
      module, "Statistic",
      {FK_MEMBER(Statistic, hsic), FK_MEMBER(Statistic, cka), FK_MEMBER(Statistic, mokd),
       FK_MEMBER(Statistic, ssl_hsic), FK_MEMBER(Statistic, variance), FK_MEMBER(Statistic, centred),
       FK_MEMBER(Statistic, forms), FK_MEMBER(Statistic, products), FK_MEMBER(Statistic, neighbours)});
  define_enum<FitLoss>(module, "FitLoss",
                       {FK_MEMBER(FitLoss, dependence), FK_MEMBER(FitLoss, centroid), FK_MEMBER(FitLoss, copa)});
  define_enum<Pool>(module, "Pool",
                    {FK_MEMBER(Pool, tokens), FK_MEMBER(Pool, mean), FK_MEMBER(Pool, first), FK_MEMBER(Pool, last)});

  py::class_<Layer>(module, "Layer", py::module_local())
      .def(py::init([](Address input, Address output, Index width, Format format) {
             return Layer{at(input), at(output), width, format};
           }),
           "input"_a, "output"_a, "width"_a, "format"_a);

  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init([](Statistic statistic, Kernel kernel, bool unbiased, bool proportional,
                       const std::vector<double>& scales, std::array<double, 2> bases, double gamma,
                       std::vector<Index> sizes, Index repeats) {
             if (scales.empty() || scales.size() > kMaxTerms)
               throw std::invalid_argument("too few scales, or too many");
             Plan plan{{}, {std::move(sizes), repeats}};
             Options& options = plan.options;
             options.statistic = statistic, options.kernel = kernel, options.gamma = gamma;
             options.unbiased = unbiased, options.proportional = proportional;
             options.terms = static_cast<int>(scales.size());
             std::copy(scales.begin(), scales.end(), options.scales);
             for (int side = 0; side < 2; ++side) options.base[side] = bases[side], options.median[side] = !bases[side];
             return plan;
           }),
           py::kw_only(), "statistic"_a, "kernel"_a, "unbiased"_a, "proportional"_a, "scales"_a, "bases"_a, "gamma"_a,
           "sizes"_a, "repeats"_a);
}

// The arguments are the fields of these names in common/problem.h.
inline void define_tile_operations(py::class_<Machine>& machine) {
  machine.def(
      "dependence",
      [](const Machine& self, const Plan& plan, const LayerVector& x, const LayerVector& y, Address labels,
         Address keep, Address factors, Address weights, Address result, Address bandwidth_gradient, Address owner,
         Address median_pairs) {
        Dependence call = plan.call_on(x, y);
        call.labels = at<Index>(labels), call.keep = at<bool>(keep);
        call.factors = at(factors), call.weights = at(weights);
        call.result = at(result), call.bandwidth_gradient = at(bandwidth_gradient);
        call.owner = at<Index>(owner), call.median_pairs = at<Index>(median_pairs);
        self.run(call, plan);
      },
      py::kw_only(), "plan"_a, "x"_a, "y"_a, "labels"_a, "keep"_a, "factors"_a, "weights"_a, "result"_a,
      "bandwidth_gradient"_a, "owner"_a, "median_pairs"_a);

  machine.def(
      "centred_kernel",
      [](const Machine& self, const Plan& plan, const LayerVector& x, Address factors, Address centred,
         Address result) {
        Dependence call = plan.call_on(x, {});
        call.factors = at(factors), call.centred = at(centred), call.result = at(result);
        self.run(call, plan);
      },
      py::kw_only(), "plan"_a, "x"_a, "factors"_a, "centred"_a, "result"_a);

  machine.def(
      "multiply_vectors",
      [](const Machine& self, const Plan& plan, const LayerVector& x, const LayerVector& y, Address labels,
         const Layer& vectors, Address sizes, Address result) {
        Dependence call = plan.call_on(x, y);
        call.labels = at<Index>(labels), call.result = at(result);
        call.vectors = {vectors.input, vectors.format, vectors.width, vectors.output, at<double>(sizes)};
        self.run(call, plan);
      },
      py::kw_only(), "plan"_a, "x"_a, "y"_a, "labels"_a, "vectors"_a, "sizes"_a, "result"_a);

  machine.def(
      "neighbours",
      [](const Machine& self, const Plan& plan, const LayerVector& x, Index count, Index split, Address distances,
         Address rows, Address inside) {
        Dependence call = plan.call_on(x, {});
        call.neighbours = {count, split, at(distances), at<Index>(rows), at<Index>(inside)};
        self.run(call, plan);
      },
      py::kw_only(), "plan"_a, "x"_a, "count"_a, "split"_a, "distances"_a, "rows"_a, "inside"_a);

  machine.def(
      "projection",
      [](const Machine& self, const Plan& plan, const LayerVector& x, Address labels, Address factors, FitLoss fit_loss,
         bool history, int steps, double rate, double weight_decay, Address weight, Address losses) {
        Projection call{plan.call_on(x, {}), fit_loss, history, steps, rate, weight_decay, at(weight), at(losses)};
        call.loss.labels = at<Index>(labels), call.loss.factors = at(factors);
        if (plan.batch.count())
          self.run([&](const Runtime& lent) { self.entries->projection(call, plan.batch, lent); });
      },
      py::kw_only(), "plan"_a, "x"_a, "labels"_a, "factors"_a, "fit_loss"_a, "history"_a, "steps"_a, "rate"_a,
      "weight_decay"_a, "weight"_a, "losses"_a);
}

inline LayerList listed(const LayerVector& layers) {
  if (layers.empty() || layers.size() > LayerList::kMost) throw std::invalid_argument("too few layers, or too many");
  LayerList list{static_cast<Index>(layers.size()), {}};
  std::copy(layers.begin(), layers.end(), list.of);
  return list;
}

inline void define_row_operations(py::class_<Machine>& machine) {
  machine.def(
      "choose_tokens",
      [](const Machine& self, const LayerVector& targets, Address x_mask, Address y_mask, Index samples,
         std::array<Index, 2> lengths, Pool pool, Index skip_first, double outliers, Address x_flags, Address y_flags,
         Address keep, Address soundness) {
        TokenChoice call{};
        call.targets = listed(targets), call.pool = pool, call.skip_first = skip_first, call.outliers = outliers;
        call.samples = samples, call.lengths[0] = lengths[0], call.lengths[1] = lengths[1];
        call.masks[0] = at<float>(x_mask), call.masks[1] = at<float>(y_mask);
        call.flags[0] = at<bool>(x_flags), call.flags[1] = at<bool>(y_flags);
        call.keep = at<bool>(keep), call.soundness = at<float>(soundness);
        self.run([&](const Runtime& lent) { self.entries->choose_tokens(call, lent); });
      },
      py::kw_only(), "targets"_a, "x_mask"_a, "y_mask"_a, "samples"_a, "lengths"_a, "pool"_a, "skip_first"_a,
      "outliers"_a, "x_flags"_a, "y_flags"_a, "keep"_a, "soundness"_a);

  machine.def(
      "pool_tokens",
      [](const Machine& self, const LayerVector& layers, Address flags, Index samples, Index length, bool backward) {
        const TokenMeans call{listed(layers), at<bool>(flags), samples, length, backward};
        self.run([&](const Runtime& lent) { self.entries->pool_tokens(call, lent); });
      },
      py::kw_only(), "layers"_a, "flags"_a, "samples"_a, "length"_a, "backward"_a);

  machine.def(
      "draw_resamples",
      [](const Machine& self, Address out, Index n, Index count, Index chosen, std::uint64_t seed, Index first) {
        const Resamples call{at(out), n, count, chosen, seed, first};
        self.run([&](const Runtime& lent) { self.entries->draw_resamples(call, lent); });
      },
      py::kw_only(), "out"_a, "n"_a, "count"_a, "chosen"_a, "seed"_a, "first"_a);
}

// The module adds the Machine's constructor.
inline py::class_<Machine> define_operations(py::module_& module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  define_types(module);
  py::class_<Machine> machine(module, "Machine", py::module_local());
  define_tile_operations(machine);
  define_row_operations(machine);
  return machine;
}

}  // namespace fk
