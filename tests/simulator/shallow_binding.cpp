// Preloaded in front of a sanitizer. NVIDIA's CUPTI opens nvperf with RTLD_DEEPBIND, and
// sanitizers end the process when they see that flag.
#include <dlfcn.h>

extern "C" void* dlopen(const char* path, int flags) noexcept {
  const auto next = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  return next(path, flags & ~RTLD_DEEPBIND);
}
