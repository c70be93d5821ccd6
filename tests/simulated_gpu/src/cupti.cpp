// CUPTI's activity records, written into the buffers that Kineto lends.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "simulator.h"

using namespace simulator;

namespace {

constexpr uint32_t CONTEXT = 1, STREAM = 7;  // the numbers that a real trace gives the default ones
constexpr int EXTERNAL_KINDS = CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2 + 1;
// Newer versions of a record add fields at its end, and those must read as zero.
constexpr size_t DEVICE_RECORD_BYTES = 256, HOST_RECORD_BYTES = 48;

bool is_enabled[CUPTI_ACTIVITY_KIND_COUNT];
CUpti_BuffersCallbackRequestFunc request_buffer;
CUpti_BuffersCallbackCompleteFunc return_buffer;
uint8_t *buffer;
size_t capacity, used;

// The ids of the ops and the annotations that this thread is in, innermost last.
thread_local std::vector<uint64_t> external_ids[EXTERNAL_KINDS];

// As where the driver lets only administrators profile.
CUptiResult permission() {
  return getenv("SIMULATED_GPU_DENY_CUPTI") ? CUPTI_ERROR_INSUFFICIENT_PRIVILEGES : CUPTI_SUCCESS;
}

size_t bytes_of(CUpti_ActivityKind kind) {
  bool is_on_host = kind == CUPTI_ACTIVITY_KIND_RUNTIME || kind == CUPTI_ACTIVITY_KIND_DRIVER ||
                    kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION;
  return is_on_host ? HOST_RECORD_BYTES : DEVICE_RECORD_BYTES;
}

void flush() {
  if (buffer) return_buffer(nullptr, 0, buffer, capacity, used);
  buffer = nullptr;
}

template <class Record>
void write(const Record &record) {
  Lock lock;
  if (!is_enabled[record.kind]) return;
  size_t bytes = bytes_of(record.kind), most_records;
  if (used + bytes > capacity) flush();
  if (!buffer) {
    request_buffer(&buffer, &capacity, &most_records);
    used = 0;
  }
  if (!buffer) return;  // Kineto is at its limit
  memset(buffer + used, 0, bytes);
  memcpy(buffer + used, &record, sizeof record);
  used += bytes;
}

template <class Record>
Record device_record(CUpti_ActivityKind kind, Span span, const ApiCall &call) {
  static_assert(sizeof(Record) <= DEVICE_RECORD_BYTES);
  Record record{};
  record.kind = kind;
  record.start = span.start;
  record.end = span.end;
  record.contextId = CONTEXT;
  record.streamId = STREAM;
  record.correlationId = call.correlation;
  return record;
}

CUpti_ActivityMemoryKind memory_kind(Memory memory) {
  return memory == Memory::DEVICE   ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
         : memory == Memory::PINNED ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                    : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
}

}  // namespace

void simulator::report_call(const ApiCall &call) {
  for (int kind = 0; kind < EXTERNAL_KINDS; kind++) {
    if (external_ids[kind].empty()) continue;
    CUpti_ActivityExternalCorrelation link{};
    link.kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION;
    link.externalKind = CUpti_ExternalCorrelationKind(kind);
    link.externalId = external_ids[kind].back();
    link.correlationId = call.correlation;
    write(link);
  }
  CUpti_ActivityAPI record{};
  record.kind = call.api == ApiCall::DRIVER ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
  record.cbid = call.callback_id;
  record.start = call.start;
  record.end = now();
  record.processId = getpid();
  record.threadId = uint32_t(pthread_self());
  record.correlationId = call.correlation;
  write(record);
}

void simulator::report_kernel(const char *name, Span span, const ApiCall &call) {
  auto record = device_record<CUpti_ActivityKernel9>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, span, call);
  record.name = name;
  record.registersPerThread = 32;
  record.gridX = record.gridY = record.gridZ = record.blockY = record.blockZ = 1;
  record.blockX = 128;
  write(record);
}

void simulator::report_copy(Memory from, Memory to, size_t bytes, Span span, const ApiCall &call) {
  auto record = device_record<CUpti_ActivityMemcpy>(CUPTI_ACTIVITY_KIND_MEMCPY, span, call);
  record.copyKind = from != Memory::DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : to != Memory::DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                           : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
  record.srcKind = memory_kind(from);
  record.dstKind = memory_kind(to);
  record.bytes = bytes;
  write(record);
}

void simulator::report_memset(size_t bytes, Span span, const ApiCall &call) {
  auto record = device_record<CUpti_ActivityMemset>(CUPTI_ACTIVITY_KIND_MEMSET, span, call);
  record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  record.bytes = bytes;
  write(record);
}

REPLACES CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *, CUpti_CallbackFunc, void *) { return permission(); }

REPLACES CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                                    CUpti_BuffersCallbackCompleteFunc complete) {
  Lock lock;
  request_buffer = request;
  return_buffer = complete;
  return permission();
}

REPLACES CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  Lock lock;
  is_enabled[kind] = request_buffer && permission() == CUPTI_SUCCESS;
  return permission();
}

REPLACES CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  Lock lock;
  is_enabled[kind] = false;
  return CUPTI_SUCCESS;
}

REPLACES CUptiResult cuptiActivityFlushAll(uint32_t) {
  Lock lock;
  flush();
  return CUPTI_SUCCESS;
}

REPLACES CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t bytes, CUpti_Activity **record) {
  uint8_t *next = *record ? reinterpret_cast<uint8_t *>(*record) + bytes_of((*record)->kind) : records;
  if (next >= records + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity *>(next);
  return CUPTI_SUCCESS;
}

REPLACES CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external_ids[kind].push_back(id);
  return CUPTI_SUCCESS;
}

REPLACES CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *) {
  if (!external_ids[kind].empty()) external_ids[kind].pop_back();
  return CUPTI_SUCCESS;
}
