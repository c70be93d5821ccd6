// Device memory is host memory that is reserved and hardly ever touched, so 80 GiB of it cost nothing.
#include <cuda.h>
#include <cupti_runtime_cbid.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <map>

#include "simulator.h"

using namespace simulator;

namespace {

// The driver stages a pageable upload up to this size, and returns at once.
constexpr size_t MOST_BYTES_STAGED = 65536;

struct Block {
  size_t bytes;
  Memory kind;
};
struct Blocks : std::map<const char *, Block> {};

size_t device_bytes;

int allocate(void **address, size_t bytes, Memory kind) {
  Lock lock;
  *address = nullptr;
  if (!bytes) return SUCCESS;
  void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
  immortal<Blocks>()[static_cast<char *>(mapped)] = {bytes, kind};
  if (kind == Memory::DEVICE) device_bytes += bytes;
  *address = mapped;
  return SUCCESS;
}

int release(void *address) {
  Lock lock;
  auto node = immortal<Blocks>().extract(static_cast<char *>(address));
  if (!node) return address ? cudaErrorInvalidValue : cudaSuccess;
  if (node.mapped().kind == Memory::DEVICE) device_bytes -= node.mapped().bytes;
  munmap(address, node.mapped().bytes);
  return SUCCESS;
}

double microseconds_to_move(size_t bytes, Memory from, Memory to) {
  bool is_pageable = from == Memory::PAGEABLE || to == Memory::PAGEABLE;
  double bytes_per_us = is_pageable ? 1e4 : from == to ? 1.5e6 : 5e4;
  return 2 + bytes / bytes_per_us;
}

}  // namespace

Memory simulator::kind_of(const void *pointer) {
  Lock lock;
  auto address = static_cast<const char *>(pointer);
  auto after = immortal<Blocks>().upper_bound(address);
  if (after == immortal<Blocks>().begin()) return Memory::PAGEABLE;
  auto [start, block] = *--after;
  return address < start + block.bytes ? block.kind : Memory::PAGEABLE;
}

REPLACES int cudaMalloc(void **address, size_t bytes) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaMalloc_v3020);
  Lock lock;
  return device_bytes + bytes > total_memory() ? cudaErrorMemoryAllocation : allocate(address, bytes, Memory::DEVICE);
}

REPLACES int cudaFree(void *address) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaFree_v3020);
  if (address) wait_until(queue_end());
  return release(address);
}

REPLACES int cudaHostAlloc(void **address, size_t bytes) { return allocate(address, bytes, Memory::PINNED); }
REPLACES int cudaFreeHost(void *address) { return release(address); }

REPLACES int cudaMemGetInfo(size_t *free, size_t *total) {
  Lock lock;
  *total = total_memory();
  *free = *total - device_bytes;
  return SUCCESS;
}

REPLACES int cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  Memory kind = kind_of(pointer);
  *attributes = {};
  attributes->type = kind == Memory::DEVICE   ? cudaMemoryTypeDevice
                     : kind == Memory::PINNED ? cudaMemoryTypeHost
                                              : cudaMemoryTypeUnregistered;
  return SUCCESS;
}

REPLACES CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr *>(value) = pointer;
  return CUDA_SUCCESS;
}

REPLACES int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
  if (is_capturing()) return SUCCESS;
  copy_contents(to, from, bytes);
  Memory source = kind_of(from), target = kind_of(to);
  Span span = enqueue(microseconds_to_move(bytes, source, target));
  report_copy(source, target, bytes, span, call);
  if (target == Memory::PAGEABLE || (source == Memory::PAGEABLE && bytes > MOST_BYTES_STAGED)) wait_until(span.end);
  return SUCCESS;
}

REPLACES int cudaMemsetAsync(void *, int, size_t bytes) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020);
  if (is_capturing()) return SUCCESS;
  report_memset(bytes, enqueue(microseconds_to_move(bytes, Memory::DEVICE, Memory::DEVICE)), call);
  return SUCCESS;
}
