#include "core/pm_channel.h"

#include <algorithm>

#include "core/device.h"
#include "core/tracer.h"

namespace sampler {
namespace {

using namespace std::chrono_literals;

// Load is the part of the thread's time that reading takes.
constexpr double kComfortableLoad = 0.35;
constexpr double kHeavyLoad = 0.8;
constexpr size_t kSamplesToJudgeCost = 32;
constexpr size_t kSamplesPerSlice = 8;
constexpr int kMostQuickRebuilds = 3;
constexpr uint64_t kCoarsestAdaptiveInterval = 1'000'000'000;

// The next of 1, 2, 5, 10, 20, ...
uint64_t round_up(double interval) {
  for (uint64_t decade = 1;; decade *= 10) {
    for (uint64_t step : {1, 2, 5}) {
      if (step * decade >= interval) return step * decade;
    }
  }
}

bool is_pace_problem(const std::string& cause) {
  return cause == "overflow" || cause == "image_full" || cause == "backlog";
}

}  // namespace

PmChannel::PmChannel(CounterSet& counters, const SessionConfig& config, bool adaptive)
    : counters_(counters),
      config_(config),
      adaptive_(adaptive),
      session_(std::make_unique<PmSession>(counters, config)) {}

void PmChannel::start(size_t sharers) {
  sharers_ = sharers;
  session_->start();
  sampling_ = next_is_first_ = true;
  read_from_image_ = 0;
  seen_at_rebuild_ = seen_;
  last_success_ = Clock::now();
}

// A cycle counts as a nanosecond throughout: the SYS clock is near 1 GHz.
Clock::duration PmChannel::fill_time() const {
  return std::chrono::nanoseconds(session_->capacity() * config_.interval);
}

Clock::duration PmChannel::drain_period() const {
  return std::clamp<Clock::duration>(fill_time() / 10, 100us, 50ms);
}

double PmChannel::load() const { return sample_cost_ns_ * sharers_ / config_.interval; }

void PmChannel::drain(Harvest& out) {
  if (!is_sampling()) return;
  size_t before = seen_;
  std::string trouble = collect(out);
  bool behind = seen_ - before > session_->capacity() / 4 && load() > kHeavyLoad;
  if (trouble.empty() && ((behind && adaptive_) || !session_->is_running())) {
    trouble = stop_and_collect(out);
    if (trouble.empty()) trouble = "backlog";
  }
  if (!trouble.empty()) recover(trouble, out);
}

// Reads what has arrived. Returns why the session cannot go on, if it cannot.
std::string PmChannel::collect(Harvest& out) try {
  Clock::time_point began = Clock::now();
  Decoded decoded = session_->decode();
  size_t count = decoded.samples - read_from_image_;
  while (read_from_image_ < decoded.samples) {
    // A full image loses samples, so stop while what has piled up meanwhile still fits the next.
    if (Clock::now() - began > fill_time() * 3 / 4) session_->stop();
    size_t end = std::min(read_from_image_ + kSamplesPerSlice, decoded.samples);
    keep_good(session_->read(read_from_image_, end), out);
    read_from_image_ = end;
  }
  if (count >= kSamplesToJudgeCost) {
    sample_cost_ns_ = (Clock::now() - began) / 1.0ns / count;
  }

  if (decoded.overflow || decoded.result == CUPTI_ERROR_OUT_OF_MEMORY) return "overflow";
  if (decoded.result != CUPTI_SUCCESS) {
    // Decoding can fail until the first record exists.
    auto patience = 100ms + 4 * std::chrono::nanoseconds(config_.interval);
    if (next_is_first_ && Clock::now() - last_success_ < patience) return "";
    counters_.cupti().check("cuptiPmSamplingDecodeData", CUptiResult(decoded.result));
  }
  if (decoded.stop_reason == CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL) {
    return "image_full";
  }
  last_success_ = Clock::now();
  if (read_from_image_ > 0) {
    session_->clear_image();
    read_from_image_ = 0;
  }
  return "";
} catch (const std::exception& error) {
  return error.what();
}

void PmChannel::keep_good(const Samples& read, Harvest& out) {
  size_t width = counters_.size();
  for (size_t row = 0; row < read.start.size(); ++row) {
    // A session's first sample has no true start, and Stop adds samples of no length.
    bool is_junk = next_is_first_ || read.start[row] <= 0 || read.end[row] <= read.start[row];
    next_is_first_ = false;
    ++seen_;
    if (is_junk) {
      ++out.junk;
      continue;
    }
    out.samples.start.push_back(read.start[row]);
    out.samples.end.push_back(last_stamp_ = read.end[row]);
    auto values = read.values.begin() + row * width;
    out.samples.values.insert(out.samples.values.end(), values, values + width);
  }
}

void PmChannel::recover(const std::string& cause, Harvest& out) {
  bool lasted = seen_ - seen_at_rebuild_ > 4 * session_->capacity();
  quick_rebuilds_ = lasted ? 1 : quick_rebuilds_ + 1;
  bool recurring = quick_rebuilds_ >= kMostQuickRebuilds;
  bool too_fine = is_pace_problem(cause) && (load() > kHeavyLoad || recurring);
  uint64_t lasting = round_up(config_.interval * std::max(2.0, load() / kComfortableLoad));

  Interruption interruption{cause, last_stamp_, false, config_.interval};
  if (too_fine && adaptive_ && lasting <= kCoarsestAdaptiveInterval) {
    interruption.interval = config_.interval = lasting;
    quick_rebuilds_ = 0;
  } else if (too_fine || recurring) {
    interruption.stopped = true;
    interruption.interval = too_fine ? lasting : 0;
  }

  try {
    if (interruption.stopped) {
      // Disabling waits for the end of the recording, since it can disturb tracing.
      sampling_ = false;
      session_->stop();
    } else {
      rebuild();
    }
  } catch (const std::exception& error) {
    if (!interruption.stopped) interruption = {error.what(), last_stamp_, true, 0};
    sampling_ = false;
  }
  out.interruptions.push_back(interruption);
}

// Nothing less than a new object clears an overflow or takes a new interval. Disabling the old one
// is reported to finalise all of CUPTI on some releases, tracing included.
void PmChannel::rebuild() {
  const Cupti& cupti = counters_.cupti();
  tracer::flush(cupti, false);
  session_.reset();
  tracer::resume(cupti);
  try {
    session_ = std::make_unique<PmSession>(counters_, config_);
  } catch (const CuptiError& error) {
    if (error.code != CUPTI_ERROR_NOT_INITIALIZED) throw;
    tracer::note_reset();
    initialize_profiler(cupti);
    tracer::resume(cupti);
    session_ = std::make_unique<PmSession>(counters_, config_);
  }
  start(sharers_);
}

std::string PmChannel::stop_and_collect(Harvest& out) {
  try {
    session_->stop();
  } catch (const CuptiError& error) {
    return error.what();
  }
  // No stop reason reliably means "drained", so this ends when a decode brings nothing.
  for (int tries = 0; tries < 4; ++tries) {
    size_t before = seen_;
    if (std::string trouble = collect(out); !trouble.empty()) return trouble;
    if (seen_ == before) break;
  }
  return "";
}

void PmChannel::finish(Harvest& out) {
  if (!is_sampling()) return;
  sampling_ = false;
  if (std::string trouble = stop_and_collect(out); !trouble.empty()) {
    out.interruptions.push_back({trouble, last_stamp_, false, config_.interval});
  }
}

}  // namespace sampler
