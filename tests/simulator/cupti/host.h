// What the device side needs to know of the config images that host objects have made.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cupti/common.h"

namespace sim::cupti {

struct Config {
  std::string chip;
  std::vector<std::string> metrics;
  bool for_sampling = false;
  int live_hosts = 0;
  Time last_host_freed_at = 0;
};

std::optional<Config> find_config(const uint8_t* image, size_t bytes);

std::string availability_image(const std::string& chip);

std::vector<std::string> copy_names(const char** names, size_t count);

// Whether NVIDIA's library knows this metric on the host object's chip.
bool is_metric(CUpti_Profiler_Host_Object* host, const std::string& name);

std::string chip_of(CUpti_Profiler_Host_Object* host);

}  // namespace sim::cupti
