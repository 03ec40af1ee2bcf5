#include "gpu/driver.h"

namespace sim {

std::atomic<bool> driver_initialized{false}, kernels_traced{false};
std::atomic<void (*)(const ApiCall&)> tracer{nullptr};
std::atomic<bool (*)()> thread_has_context{nullptr};

}  // namespace sim
