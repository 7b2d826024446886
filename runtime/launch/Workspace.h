// The layout of the workspace: where a plan's temporaries lie in the device scratch memory that the
// caller lends.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// Temporaries that are never live in the same stage may share memory. Where the call has
/// kResiduals, its residuals lie there instead, one after another.
class Workspace {
public:
  /// Lays out the temporaries of the stages from `first` to before `end`.
  Workspace(const Plan &plan, int first, int end, const Call &call);

  [[nodiscard]] size_t bytes() const { return total; }
  /// The f32 elements that kResiduals has, if the call has it.
  [[nodiscard]] size_t residualCount() const { return residualBytes / sizeof(float); }
  /// Adds the temporaries to the call's views.
  void addViews(Call &call) const;

private:
  struct Place {
    const Temporary *temporary;
    Shape shape;
    /// The stage from which no other temporary may have its memory.
    int firstStep;
    size_t offset, end;
  };

  std::vector<Place> places, residuals;
  size_t total = 0, residualBytes = 0;
};

} // namespace recurc::runtime
