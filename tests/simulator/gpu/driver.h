// What the stand-ins for the driver and for CUPTI know of each other.
#pragma once

#include <atomic>
#include <vector>

#include "gpu/work.h"

namespace sim {

struct ApiCall {
  uint32_t callback_id = 0, correlation = 0, result = 0;
  Span span;
  std::vector<Execution> executions;
};

extern std::atomic<bool> driver_initialized, kernels_traced;
extern std::atomic<void (*)(const ApiCall&)> tracer;  // called on the calling thread
extern std::atomic<bool (*)()> thread_has_context;

// Ends an entry point with this result.
struct Refusal {
  int code;
};

inline void require(bool condition, int code) {
  if (!condition) throw Refusal{code};
}

}  // namespace sim
