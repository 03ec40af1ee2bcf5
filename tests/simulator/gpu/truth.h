// The file given to --truth: a line of JSON for everything that really happened.
#pragma once

#include "gpu/work.h"

namespace sim {

void log_work(const char* event, const Execution& execution, const Work& work);
void log_event(const char* event, int device);  // `device` is a CUDA ordinal, or -1

}  // namespace sim
