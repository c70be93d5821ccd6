// The device's one queue. Work computes nothing: it only moves the moment at which the queue will be empty.
#include <cupti_runtime_cbid.h>
#include <unistd.h>
#include <x86intrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "simulator.h"

namespace simulator {
namespace {

// All made up, though of the order of a data-centre card's.
constexpr double LAUNCH_CALL_US = 3;
constexpr double LAUNCH_LATENCY_US = 4;
constexpr double SHORTEST_KERNEL_US = 2;
constexpr double THREADS_PER_US = 1e5;
constexpr double MULTIPLY_ADDS_PER_US = 2.5e7;
constexpr double TENSOR_CORE_MULTIPLY_ADDS_PER_US = 3.5e8;

std::atomic<Ticks> end_of_queue;
std::atomic<uint32_t> last_correlation;
std::atomic<int> kernels_run;
thread_local const char *last_launched = "";

double ticks_per_microsecond() {
  static const double rate = [] {
    auto began = std::chrono::steady_clock::now();
    Ticks first = now();
    usleep(20'000);
    std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - began;
    return (now() - first) / elapsed.count();
  }();
  return rate;
}

Ticks to_ticks(double microseconds) { return microseconds * ticks_per_microsecond(); }

}  // namespace

ApiCall::ApiCall(uint32_t callback_id, Api api)
    : callback_id(callback_id), api(api), start(now()), correlation(++last_correlation) {}

ApiCall::~ApiCall() { report_call(*this); }

Ticks now() { return __rdtsc(); }

double to_microseconds(int64_t ticks) { return ticks / ticks_per_microsecond(); }

void wait_until(Ticks moment) {
  // Sleeping overshoots, so spin for the last stretch.
  for (double left; (left = to_microseconds(moment - now())) > 0;)
    if (left > 300) usleep(left - 200);
}

Ticks queue_end() { return end_of_queue; }

Span enqueue(double microseconds) {
  Lock lock;
  Ticks start = std::max(queue_end(), now() + to_ticks(LAUNCH_LATENCY_US));
  end_of_queue = start + to_ticks(microseconds);
  return {start, end_of_queue};
}

void run(const Kernel &kernel, const ApiCall &call) {
  kernels_run++;
  report_kernel(kernel.name, enqueue(kernel.microseconds), call);
}

void launch(const Kernel &kernel, const ApiCall &call) {
  wait_until(call.start + to_ticks(LAUNCH_CALL_US));
  last_launched = kernel.name;
  if (!capture(kernel)) run(kernel, call);
}

int launch(const Kernel &kernel) {
  launch(kernel, ApiCall(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000));
  return SUCCESS;
}

const char *last_kernel() { return last_launched; }

double microseconds_for_threads(double threads) { return SHORTEST_KERNEL_US + threads / THREADS_PER_US; }

double microseconds_for_products(double multiply_adds, bool on_tensor_cores) {
  double rate = on_tensor_cores ? TENSOR_CORE_MULTIPLY_ADDS_PER_US : MULTIPLY_ADDS_PER_US;
  return SHORTEST_KERNEL_US + multiply_adds / rate;
}

extern "C" int simulated_gpu_kernels() { return kernels_run; }

}  // namespace simulator
