// Simulated time is real time, in ns since the epoch.
#pragma once

#include <time.h>

#include <cstdint>

namespace sim {

using Time = int64_t;
constexpr Time microsecond = 1000, millisecond = 1000000, second = 1000000000;

struct Span {
  Time start = 0, end = 0;
};

inline Time now(clockid_t clock = CLOCK_REALTIME) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * second + time.tv_nsec;
}

inline void wait_until(Time deadline) {
  constexpr Time shortest_sleep = 60 * microsecond;
  for (Time left; (left = deadline - now()) > 0;) {
    timespec pause{left / second, left % second};
    if (left > shortest_sleep) nanosleep(&pause, nullptr);
  }
}

}  // namespace sim
