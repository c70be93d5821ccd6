// Streams, events and waiting. A stream is only a name for the one queue, and an event is a moment in it.
#include <cupti_runtime_cbid.h>
#include <driver_types.h>

#include <algorithm>

#include "simulator.h"

using namespace simulator;

namespace {

int synchronize(Ticks moment, uint32_t callback_id) {
  ApiCall call(callback_id);
  if (invalidate_capture()) return cudaErrorStreamCaptureUnsupported;
  wait_until(moment);
  return SUCCESS;
}

int query(Ticks moment) { return now() >= moment ? cudaSuccess : cudaErrorNotReady; }

}  // namespace

REPLACES int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return SUCCESS;
}

REPLACES int cudaStreamCreate(void **stream) {
  *stream = new char;
  return SUCCESS;
}

REPLACES int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
REPLACES int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
REPLACES int cudaStreamQuery() { return query(queue_end()); }

REPLACES int cudaStreamSynchronize() {
  return synchronize(queue_end(), CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
}

REPLACES int cudaDeviceSynchronize() {
  return synchronize(queue_end(), CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020);
}

REPLACES int cudaEventCreate(Ticks **event) {
  *event = new Ticks{};
  return SUCCESS;
}

REPLACES int cudaEventCreateWithFlags(Ticks **event) { return cudaEventCreate(event); }

REPLACES int cudaEventDestroy(Ticks *event) {
  delete event;
  return SUCCESS;
}

REPLACES int cudaEventRecord(Ticks *event) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaEventRecord_v3020);
  *event = std::max(queue_end(), now());
  return SUCCESS;
}

REPLACES int cudaEventRecordWithFlags(Ticks *event) { return cudaEventRecord(event); }
REPLACES int cudaEventQuery(Ticks *event) { return query(*event); }

REPLACES int cudaEventSynchronize(Ticks *event) {
  return synchronize(*event, CUPTI_RUNTIME_TRACE_CBID_cudaEventSynchronize_v3020);
}

REPLACES int cudaEventElapsedTime(float *milliseconds, Ticks *start, Ticks *end) {
  *milliseconds = to_microseconds(*end - *start) / 1e3;
  return query(std::max(*start, *end));
}
