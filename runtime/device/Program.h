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

/// The value of a kernel's argument, up to the addresses that each launch supplies. With a negative
/// `position` it is the constant `number`. Otherwise it is addresses[position] + number, in bytes.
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

/// One launch of one kernel.
struct Dispatch {
  const Kernel *kernel;
  /// The size of the grid, and the call's T.
  int64_t blocks, tokens;
  /// One for each of the kernel's arguments.
  std::vector<Operand> operands;
  /// Whether it may start before the previous kernel has ended, by programmatic dependent launch.
  bool startsEarly = false;
  /// Whether it is one wave of a staggered kernel.
  bool isStaggered = false;
};

/// The kernels of one plan. Each backend has a subclass.
class Program {
public:
  Program(Plan plan, int processors) : plan(std::move(plan)), processors(processors) {}
  Program(const Program &) = delete;
  virtual ~Program() = default;

  /// Throws if this call is too large for the kernel on this device.
  virtual void checkLimits(const Kernel &kernel, const Call &call) const {}
  /// Enqueues the dispatches in order. Call::tensorCount describes `addresses`.
  virtual void run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
                   void *stream) const = 0;
  /// Enqueues a 2D memset, which zeroes `bytes` bytes in each row. The rows' stride counts bytes.
  virtual void zeroRows(void *start, int64_t bytes, Extent rows, void *stream) const = 0;
  /// Adds to a kernel's JSON what is known only once it is loaded, such as its registers and
  /// spills.
  virtual void report(const Kernel &kernel, nlohmann::json &entry) const {}

  const Plan plan;
  /// The SMs, or CPU threads, that share the blocks of a launch.
  const int processors;
  /// The most heads that one block of a map over chunks may take.
  int64_t longestStrip = INT32_MAX;
  /// The device's address of its kErrorFlags.
  uint64_t errorFlags = 0;
};

/// The JSON of recurc_kernel_plan. `loaded` is null for code that no device has loaded.
nlohmann::json describePlan(const Plan &plan, const Program *loaded);

} // namespace recurc::runtime
