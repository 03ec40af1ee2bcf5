// The clock that records are stamped with.
#include <cmath>

#include "cupti/common.h"

namespace sim::cupti {
namespace {

struct Anchor {
  Time time = 0;
  uint64_t stamp = 0;
};

struct ClientClock {
  Anchor anchor;
  double per_ns = 1;

  uint64_t at(Time time) const {
    return anchor.stamp + std::llround((time - anchor.time) * per_ns);
  }
};

std::mutex clock_mutex;
ClientClock callback_clock;  // unset while its anchor is at 0
int registrations = 0;

template <class Read>
Anchor take_anchor(Read read) {
  Anchor best;
  Time tightest = second;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const Time before = now();
    const uint64_t stamp = read();
    const Time width = now() - before;
    if (width >= tightest) continue;
    tightest = width;
    best = {before + width / 2, stamp};
  }
  return best;
}

uint64_t default_stamp(Time time) {
  if (!on(Switch::monotonic_clock)) return time;
  static const ClientClock raw{take_anchor([] { return now(CLOCK_MONOTONIC_RAW); })};
  return raw.at(time);
}

}  // namespace

uint64_t stamp(Time time) {
  std::lock_guard lock(clock_mutex);
  if (callback_clock.anchor.time) return callback_clock.at(time);
  const double ghz =
      value(on(Switch::tick_clock) ? Switch::tick_clock : Switch::after_torch_profiler);
  if (ghz == 0) return default_stamp(time);
  static const Anchor first_use{now(), 75'000'000'000'000};
  return ClientClock{first_use, ghz}.at(time);
}

void forget_timestamp_callback() {
  std::lock_guard lock(clock_mutex);
  callback_clock = {};
}

extern "C" {

CUptiResult cuptiGetTimestamp(uint64_t* result) {
  return entry(__func__, [&] {
    out(result) = on(Switch::timestamp_ignores_callback) ? default_stamp(now()) : stamp(now());
  });
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc callback) {
  return entry(__func__, [&] {
    require(callback, CUPTI_ERROR_INVALID_PARAMETER);
    const Anchor first = take_anchor(callback);
    wait_until(first.time + 20 * millisecond);
    const Anchor last = take_anchor(callback);
    std::lock_guard lock(clock_mutex);
    callback_clock = {last, double(last.stamp - first.stamp) / (last.time - first.time)};
    // Each further registration spoils one more leading kernel record.
    if (registrations++) set(Switch::foreign_clock, registrations - 1);
  });
}

}  // extern "C"
}  // namespace sim::cupti
