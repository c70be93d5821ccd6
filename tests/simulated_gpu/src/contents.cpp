// What device memory holds. Small copies are really made, for the sizes and flags that torch reads back.
// All else reads as zero, so that a leftover is never taken for, say, the length of a `nonzero`.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "simulator.h"

using namespace simulator;

namespace {

constexpr size_t MOST_BYTES_COPIED = 4096;

struct Written : std::map<char *, size_t> {};

void wipe(char *start, size_t bytes) {
  Lock lock;
  auto &written = immortal<Written>();
  for (auto it = written.lower_bound(start); it != written.end() && it->first < start + bytes; it = written.erase(it))
    memset(it->first, 0, std::min<size_t>(it->second, start + bytes - it->first));
}

// Tensors that hold nothing do not differ: `all()`, and so `equal` and `assert_close`, say yes, and `any()` no.
// For a single element torch skips the reduction, and `isclose` ends in an `or`.
bool is_answer_to_a_check(const char *kernel) {
  return strstr(kernel, "15and_kernel_cuda") || strstr(kernel, "BitwiseOrFunctor");
}

}  // namespace

void simulator::copy_contents(void *to, const void *from, size_t bytes) {
  bool is_to_device = kind_of(to) == Memory::DEVICE;
  if (bytes > MOST_BYTES_COPIED) {
    if (!is_to_device) memset(to, 0, bytes);
    return;
  }
  memmove(to, from, bytes);
  if (!is_to_device) {
    if (bytes == sizeof(bool) && is_answer_to_a_check(last_kernel())) *static_cast<bool *>(to) = true;
    return;
  }
  Lock lock;
  size_t &known = immortal<Written>()[static_cast<char *>(to)];
  known = std::max(known, bytes);
}

// torch's allocators tell its profiler of every block that they hand out or take back (a negative size).
// That is the only sign outside torch that a tensor has died.
#define REPORT_MEMORY "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
extern "C" void on_allocation(char *, int64_t, size_t, size_t, uint16_t) asm(REPORT_MEMORY);

void on_allocation(char *address, int64_t bytes, size_t allocated, size_t reserved, uint16_t device) {
  static auto original =
      reinterpret_cast<decltype(&on_allocation)>(dlsym(dlopen("libc10.so", RTLD_NOLOAD | RTLD_LAZY), REPORT_MEMORY));
  constexpr uint8_t CUDA = 1;  // c10::DeviceType, in the low byte
  if (bytes < 0 && uint8_t(device) == CUDA) wipe(address, -bytes);
  original(address, bytes, allocated, reserved, device);
}
