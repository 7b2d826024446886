#include "runtime/device/Program.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {

nlohmann::json describePlan(const Plan &plan, const Program *loaded) {
  nlohmann::json steps = nlohmann::json::array();
  for (const Step &step : plan.steps) {
    nlohmann::json variants = nlohmann::json::array();
    for (const auto &[kernel, waveCost, blocks, takesNextStep, notes] : step.variants) {
      variants.push_back({{"name", kernel.name},
                          {"notes", notes},
                          {"threads", kernel.threads},
                          {"shared_bytes", kernel.sharedBytes}});
      if (loaded != nullptr)
        loaded->report(kernel, variants.back());
    }
    steps.push_back({{"purpose", step.purpose},
                     {"variants", variants},
                     {"segmented", std::ssize(steps) >= plan.firstSplitStep}});
  }
  return {{"form", plan.form}, {"chunk", plan.chunk}, {"remarks", plan.remarks}, {"steps", steps}};
}

} // namespace recurc::runtime
