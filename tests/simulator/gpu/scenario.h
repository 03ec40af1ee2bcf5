// Kernels that a test describes in the file given to --scenario.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "gpu/work.h"

namespace sim {

using Properties = std::map<std::string, double>;

// The scenario's line for this kernel, worked out for its arguments and grid.
std::optional<Properties> scenario_properties(const Operation& kernel);

}  // namespace sim
