// What the device says about itself: one card with the limits of an H100, under a name that no card has.
#include <dlfcn.h>
#include <driver_types.h>

#include <cstdlib>
#include <cstring>

#include "simulator.h"

using namespace simulator;

namespace {

constexpr int CUDA_VERSION = 13000;
constexpr int MULTIPROCESSORS = 132;
constexpr int SHARED_BYTES = 227 << 10;

bool driver_has_started;

int answer(int *where, int value) {
  *where = value;
  return SUCCESS;
}

int attribute_value(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1'900'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

}  // namespace

size_t simulator::total_memory() {
  const char *mebibytes = getenv("SIMULATED_GPU_MEMORY_MIB");
  return (mebibytes ? strtoull(mebibytes, nullptr, 10) : 80 << 10) << 20;
}

extern "C" int simulated_gpu_driver_has_started() { return driver_has_started; }

REPLACES int cudaGetDeviceCount(int *count) {
  driver_has_started = true;
  return answer(count, 1);
}

REPLACES int cudaGetDevice(int *index) { return answer(index, 0); }
REPLACES int cuDeviceGet(int *index) { return answer(index, 0); }
REPLACES int cuCtxGetDevice(int *index) { return answer(index, 0); }
REPLACES int cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
REPLACES int cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION); }
REPLACES int cudaDeviceGetAttribute(int *value, cudaDeviceAttr which) { return answer(value, attribute_value(which)); }
REPLACES int cuDeviceGetAttribute(int *value, cudaDeviceAttr which) { return answer(value, attribute_value(which)); }

REPLACES int cudaGetDeviceProperties(cudaDeviceProp *card) {
  *card = {};
  strcpy(card->name, "Simulated GPU");
  card->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
  card->totalGlobalMem = total_memory();
  card->multiProcessorCount = MULTIPROCESSORS;
  card->warpSize = 32;
  card->l2CacheSize = 50 << 20;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = attribute_value(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = attribute_value(cudaDevAttrMaxGridDimY);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute_value(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute_value(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = SHARED_BYTES;
  return SUCCESS;
}

REPLACES int cuDevicePrimaryCtxGetState(int, unsigned *flags, int *is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

REPLACES int cuCtxGetCurrent(void **context) {
  *context = &driver_has_started;  // any address will do
  return SUCCESS;
}

REPLACES int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                              cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return SUCCESS;
}

// Libraries with a runtime of their own find no driver. NVRTC does without, and cuSOLVER and cuSPARSE raise.
REPLACES int cuGetExportTable() { return cudaErrorNotSupported; }
REPLACES int cuGetProcAddress() { return cudaErrorNotSupported; }
REPLACES int cuGetProcAddress_v2() { return cudaErrorNotSupported; }
