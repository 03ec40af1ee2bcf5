// The one subscriber's place. No callback is ever delivered to it.
#include <cstdio>

#include "cupti/common.h"
#include "gpu/truth.h"

namespace sim::cupti {
namespace {

constexpr const char* unnamed = "CUPTI for <not provided>";

std::mutex subscriber_mutex;
uintptr_t subscriber = 0, last_subscriber = 0x5000;
char subscriber_name[CUPTI_SUBSCRIBER_NAME_MAX_LEN];

const char* holder() {
  if (subscriber) return subscriber_name;
  if (on(Switch::under_ncu)) return "Nsight Compute";
  if (on(Switch::after_torch_profiler)) return unnamed;
  return on(Switch::subscriber_taken) ? "Nsight Systems" : nullptr;
}

void subscribe(CUpti_SubscriberHandle* handle, const CUpti_SubscriberParams& params) {
  std::lock_guard lock(subscriber_mutex);
  if (const char* name = holder()) {
    if (params.oldSubscriberName)
      std::snprintf(params.oldSubscriberName, params.oldSubscriberSize, "%s", name);
    throw Refusal{CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED};
  }
  out(handle) = CUpti_SubscriberHandle(last_subscriber += 16);
  subscriber = last_subscriber;
  std::snprintf(subscriber_name, sizeof subscriber_name, "%s",
                params.subscriberName ? params.subscriberName : unnamed);
  log_event("subscribe", -1);
}

}  // namespace

void refuse_under_ncu() {
  require(!on(Switch::under_ncu), CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
}

void drop_subscriber() {
  std::lock_guard lock(subscriber_mutex);
  subscriber = 0;
}

extern "C" {

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc, void*) {
  return entry(__func__, [&] { subscribe(handle, {}); });
}

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc, void*,
                              CUpti_SubscriberParams* params) {
  return entry(__func__, [&] {
    if (params) check_size(params, 32, 40, 1302);
    subscribe(handle, params ? *params : CUpti_SubscriberParams{});
  });
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  return entry(__func__, [&] {
    std::lock_guard lock(subscriber_mutex);
    require(handle && uintptr_t(handle) == subscriber, CUPTI_ERROR_INVALID_PARAMETER);
    subscriber = 0;
    log_event("unsubscribe", -1);
  });
}

}  // extern "C"
}  // namespace sim::cupti
