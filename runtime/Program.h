// Compiled code, loaded on one device.
#pragma once

#include "dialect/contract/Plan.h"
#include "runtime/Call.h"

#include <nlohmann/json_fwd.hpp>

#include <memory>

namespace recurc::runtime {

/// What the compiler made, and the cache keeps.
struct Binary {
  Plan plan;
  /// PTX, SPIR-V, an object file, or printed IR.
  std::string code;
};

class Program {
public:
  Program(Plan plan, int processors) : plan(std::move(plan)), processors(processors) {}
  Program(const Program &) = delete;
  virtual ~Program() = default;

  [[nodiscard]] size_t chooseVariant(size_t step, const Call &call) const;
  void launch(const Call &call, void *stream) const;
  /// Adds to a kernel's JSON what only the device knows.
  virtual void report(const Kernel &kernel, nlohmann::json &entry) const {}

  const Plan plan;

protected:
  struct Dispatch {
    const Kernel *kernel;
    /// `row` says which of the call's launches this is.
    int64_t blocks, row;
  };
  virtual void run(const std::vector<Dispatch> &dispatches, const Call &call,
                   void *stream) const = 0;
  /// The value of any argument but a tensor map.
  static int64_t valueOf(const Argument &argument, const Call &call, int64_t row);

  const int processors;
};

nlohmann::json describePlan(const Plan &plan, const Program *loaded);

} // namespace recurc::runtime
