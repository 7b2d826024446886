// Where a plan's temporaries lie in the memory that the caller lends.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// Temporaries whose steps do not overlap share their bytes.
class Workspace {
public:
  /// For the steps from `first` to before `end`.
  Workspace(const Plan &plan, int first, int end, const Call &call);

  [[nodiscard]] size_t bytes() const { return total; }
  /// Adds the temporaries to the call's views.
  void lend(Call &call) const;

private:
  struct Place {
    const Temporary *temporary;
    Shape shape;
    size_t offset, end;
  };

  std::vector<Place> places;
  size_t total = 0;
};

} // namespace recurc::runtime
