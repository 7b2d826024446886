// Compiled code, loaded on one device.
#pragma once

#include "dialect/contract/Plan.h"
#include "runtime/call/Call.h"

#include <nlohmann/json_fwd.hpp>

#include <memory>

namespace recurc::runtime {

/// What the compiler made, and the cache keeps.
struct Binary {
  Plan plan;
  /// PTX, SPIR-V, an object file, or printed IR.
  std::string code;
};

/// A kernel's argument: a number, or the bytes from one of a launch's addresses.
struct Operand {
  int64_t number = 0;
  int position = -1;
  /// For a tensor map: its axes, innermost first, and the size of an element.
  std::vector<Extent> extents;
  int elementBytes = 0;

  [[nodiscard]] int64_t valueAt(std::span<void *const> addresses) const {
    return position < 0 ? number : reinterpret_cast<intptr_t>(addresses[position]) + number;
  }
};

struct Dispatch {
  const Kernel *kernel;
  int64_t blocks, tokens;
  std::vector<Operand> operands;
  bool startsEarly = false;
};

class Program {
public:
  Program(Plan plan, int processors) : plan(std::move(plan)), processors(processors) {}
  Program(const Program &) = delete;
  virtual ~Program() = default;

  virtual void checkLimits(const Kernel &kernel, const Call &call) const {}
  virtual void run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
                   void *stream) const = 0;
  /// Writes `bytes` zeros to each row, in the order of the stream. The rows' stride counts bytes.
  virtual void zeroRows(void *start, int64_t bytes, Extent rows, void *stream) const = 0;
  /// Adds to a kernel's JSON what only the device knows.
  virtual void report(const Kernel &kernel, nlohmann::json &entry) const {}

  const Plan plan;
  const int processors;
  /// The device's address of its kErrorFlags.
  uint64_t errorFlags = 0;
};

nlohmann::json describePlan(const Plan &plan, const Program *loaded);

} // namespace recurc::runtime
