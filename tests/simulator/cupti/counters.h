// Reads an NVIDIA metric name, unit__counter.rollup.submetric, as a formula over the truth.
#pragma once

#include "cupti/monitor.h"

namespace sim::cupti {

class Counter {
 public:
  Counter(const std::string& name, const Chip& chip);
  double evaluate(const Sample& sample) const;

 private:
  enum class Source { quantity, dram_both, stepped_blocks, cycles, duration, hit_rate, constant };
  enum class Clock { sm, dram, other };

  void choose_source(const std::string& unit, const std::string& counter);
  void choose_sm_source(const std::string& counter);
  void use(Quantity quantity, double scale = 1);
  void use_time(Quantity quantity, double scale = 1);
  double ratio(const Sample& sample) const;

  const Chip& chip_;
  std::string rollup_, submetric_;
  Source source_ = Source::quantity;
  Clock clock_ = Clock::other;
  Quantity quantity_ = busy_ns;
  double scale_ = 1, peak_scale_ = 1, instances_ = 1;
  bool in_cycles_ = false;  // the quantity is a time, and the counter counts its cycles
};

}  // namespace sim::cupti
