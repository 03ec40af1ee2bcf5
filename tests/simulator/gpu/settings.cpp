#include "gpu/settings.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace sim {
namespace {

struct SwitchSpec {
  const char* name;
  double usual;
};

constexpr SwitchSpec switch_specs[] = {
#define SWITCH(name, value) {#name, value},
#include "gpu/switches.def"
#undef SWITCH
};

double switch_value(const std::string& text) {
  const char* sites[] = {"initialize", "availability", "availability_data",
                         "enable",     "config",       "start"};
  for (int i = 0; i < int(std::size(sites)); ++i)
    if (text == sites[i]) return int(Site::initialize) + i;
  char* end = nullptr;
  double number = std::strtod(text.c_str(), &end);
  if (*end) bad_setting("'" + text + "' is neither a number nor a call site");
  return number;
}

struct Switches {
  std::atomic<double> values[int(Switch::count)] = {};

  Switches() {
    for (const auto& setting : split(environment("SIMULATOR_SWITCHES"), ',')) apply(setting);
  }

  void apply(const std::string& setting) {
    auto parts = split(setting, '=');
    if (parts.empty()) bad_setting("a fault or variant needs a name");
    std::replace(parts[0].begin(), parts[0].end(), '-', '_');
    if (parts.size() > 1 && parts[1] == "availability-data") parts[1] = "availability_data";
    for (int i = 0; i < int(Switch::count); ++i) {
      if (parts[0] != switch_specs[i].name) continue;
      values[i] = parts.size() > 1 ? switch_value(parts[1]) : switch_specs[i].usual;
      return;
    }
    bad_setting("no fault or variant '" + setting + "'");
  }
};

Switches& switches() {
  static Switches instance;
  return instance;
}

}  // namespace

double value(Switch which) { return switches().values[int(which)]; }

void set(Switch which, double value) { switches().values[int(which)] = value; }

double count_down(Switch which) {
  auto& slot = switches().values[int(which)];
  double before = slot;
  while (before > 0 && !slot.compare_exchange_weak(before, std::max(0.0, before - 1))) {
  }
  return before;
}

int cupti_release() {
  static const int release = [] {
    int major = 13, minor = 0;
    std::sscanf(environment("SIMULATOR_CUPTI").c_str(), "%d.%d", &major, &minor);
    return major * 100 + minor;
  }();
  return release;
}

std::string environment(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (size_t from = 0; from < text.size();) {
    size_t to = std::min(text.find(separator, from), text.size());
    if (to > from) parts.push_back(text.substr(from, to - from));
    from = to + 1;
  }
  return parts;
}

void violation(const char* rule, const std::string& what) {
  std::fprintf(stderr, "simulator: rule violated: %s: %s\n", rule, what.c_str());
  std::abort();
}

void bad_setting(const std::string& what) {
  std::fprintf(stderr, "simulator: %s\n", what.c_str());
  std::_Exit(125);
}

}  // namespace sim

// Lets a test change a fault or variant as it runs: "busy", "denied=start", "busy=0".
extern "C" void simulatorSet(const char* setting) { sim::switches().apply(setting); }
