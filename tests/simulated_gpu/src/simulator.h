// What the parts of the simulated GPU share. README.md, one folder up, has the overview.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

// Marks a function that takes the place of NVIDIA's. Where NVIDIA's header is not included, it declares
// only the leading parameters, up to the last one that it reads, which the x86-64 calling convention allows.
#define REPLACES extern "C"

namespace simulator {

constexpr int SUCCESS = 0;  // in every one of NVIDIA's libraries

// torch calls in before this library's globals are built and after they are destroyed.
template <class T>
T &immortal() {
  static T *object = new T;
  return *object;
}

// Guards all of the device's state. Autograd launches from a thread of its own.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(immortal<std::recursive_mutex>()) {}
};

// queue.cpp: time, and the one queue that all streams share.

using Ticks = uint64_t;  // of the CPU's time-stamp counter, the clock that Kineto asks CUPTI to use

struct Span {
  Ticks start, end;
};

struct Kernel {
  const char *name;  // must outlive the process's last profile
  double microseconds;
};

// A call on the host, as the profiler lists it. It lasts from construction to destruction.
struct ApiCall {
  enum Api { RUNTIME, DRIVER };
  explicit ApiCall(uint32_t callback_id, Api api = RUNTIME);
  ~ApiCall();

  const uint32_t callback_id;
  const Api api;
  const Ticks start;
  const uint32_t correlation;  // ties the call to the work that it queued
};

Ticks now();
double to_microseconds(int64_t ticks);
void wait_until(Ticks moment);
Ticks queue_end();
Span enqueue(double microseconds);
void run(const Kernel &kernel, const ApiCall &call);
void launch(const Kernel &kernel, const ApiCall &call);  // runs it, or adds it to the graph being captured
int launch(const Kernel &kernel);                        // through cudaLaunchKernel, as a library does
const char *last_kernel();                               // the name of this thread's latest
double microseconds_for_threads(double threads);
double microseconds_for_products(double multiply_adds, bool on_tensor_cores);

// graphs.cpp

bool capture(const Kernel &kernel);  // false if no graph is being captured
bool is_capturing();
bool invalidate_capture();  // false if there is none

// device.cpp, memory.cpp and contents.cpp

enum class Memory { PAGEABLE, PINNED, DEVICE };

Memory kind_of(const void *pointer);
size_t total_memory();
void copy_contents(void *to, const void *from, size_t bytes);

// cupti.cpp: what the profiler is told.

void report_call(const ApiCall &call);
void report_kernel(const char *name, Span span, const ApiCall &call);
void report_copy(Memory from, Memory to, size_t bytes, Span span, const ApiCall &call);
void report_memset(size_t bytes, Span span, const ApiCall &call);

}  // namespace simulator
