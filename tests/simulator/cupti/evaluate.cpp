// Evaluating a sample on the host, at about the real cost.
#include <cmath>
#include <map>

#include "cupti/costs.h"
#include "cupti/counters.h"
#include "cupti/host.h"
#include "cupti/image.h"
#include "gpu/replay.h"

namespace sim::cupti {
namespace {

const Counter& counter_named(CUpti_Profiler_Host_Object* host, const Chip& chip,
                             const std::string& name) {
  static std::mutex mutex;
  static auto* known = new std::map<const Chip*, std::map<std::string, Counter>>;
  std::lock_guard lock(mutex);
  auto& counters = (*known)[&chip];
  const auto found = counters.find(name);
  if (found != counters.end()) return found->second;
  require(name.find('.') != name.npos && is_metric(host, name), CUPTI_ERROR_INVALID_METRIC_NAME);
  return counters.try_emplace(name, name, chip).first->second;
}

// The cost is slept off in lumps, which takes the real time and leaves the cores free.
void pay(Time cost) {
  constexpr Time lump = 500 * microsecond;
  thread_local Time debt = 0;
  if ((debt += cost) < lump) return;
  const Time before = now();
  wait_until(before + debt);
  debt = std::max(debt - (now() - before), -4 * lump);
}

}  // namespace

extern "C" CUptiResult cuptiProfilerHostEvaluateToGpuValues(
    CUpti_Profiler_Host_EvaluateToGpuValues_Params* params) {
  return entry(__func__, [&] {
    CHECK_SIZE(params, CUpti_Profiler_Host_EvaluateToGpuValues_Params);
    const Image image(params->pCounterDataImage, params->counterDataImageSize);
    require(chip_of(params->pHostObject) == image.header.chip, CUPTI_ERROR_INVALID_PARAMETER);
    const Chip& chip = *find_chip(image.header.chip);
    const Sample sample = image.sample(params->rangeIndex);
    double* result = &out(params->pMetricValues);
    for (const auto& name : copy_names(params->ppMetricNames, params->numMetrics)) {
      const Counter& counter = counter_named(params->pHostObject, chip, name);
      const bool recorded = sample.replay_row >= 0 && replay()->columns.count(name);
      *result++ = !image.holds(name) ? NAN
                  : recorded         ? replay()->value(sample.replay_row, name)
                                     : counter.evaluate(sample);
    }
    pay(on(Switch::slow_evaluation) ? value(Switch::slow_evaluation) * microsecond
                                    : cost::evaluation);
  });
}

}  // namespace sim::cupti
