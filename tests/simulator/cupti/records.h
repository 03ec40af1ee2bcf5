// Activity records: their layouts, and their sizes in each release.
#pragma once

#include "cupti/common.h"

namespace sim::cupti {

struct Record {
  union {
    CUpti_ActivityKind kind;
    CUpti_ActivityKernel10 kernel;
    CUpti_ActivityMemcpy6 copy;
    CUpti_ActivityMemcpyPtoP4 peer_copy;
    CUpti_ActivityMemset4 fill;
    CUpti_ActivityAPI api;
    unsigned char bytes[248];
  };
  Time complete_at;

  void set_stamps(uint64_t start, uint64_t end);
};

size_t record_size(CUpti_ActivityKind kind);  // 0 for a kind that is never written

Record record_of(const Execution& execution);
Record record_of(const ApiCall& call, CUpti_ActivityKind kind, uint32_t callback_id,
                 uint32_t thread);

}  // namespace sim::cupti
