// Launches of torch's own kernels, and of those compiled while it runs, by Triton or by its jiterator.
#include <cuda.h>
#include <cupti_driver_cbid.h>
#include <driver_types.h>

#include <cstring>
#include <unordered_map>

#include "simulator.h"

using namespace simulator;

namespace {

constexpr double CYCLES_PER_US = 1900;

struct Names : std::unordered_map<const void *, const char *> {};

// What stands between <<< and >>>, which nvcc passes ahead of the launch.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void *stream;
};
thread_local Configuration pending;

double threads_in(dim3 grid, dim3 block) { return 1.0 * grid.x * grid.y * grid.z * block.x * block.y * block.z; }

const char *name_of(const void *function) {
  Lock lock;
  auto found = immortal<Names>().find(function);
  return found == immortal<Names>().end() ? "unnamed_kernel" : found->second;
}

// In the driver's API, a function is just its name.
CUresult launch_through_driver(CUfunction function, dim3 grid, dim3 block, uint32_t callback_id) {
  auto name = reinterpret_cast<const char *>(function);
  launch({name, microseconds_for_threads(threads_in(grid, block))}, ApiCall(callback_id, ApiCall::DRIVER));
  return CUDA_SUCCESS;
}

}  // namespace

REPLACES void **__cudaRegisterFatBinary() {
  static void *handle;
  return &handle;
}

REPLACES void __cudaRegisterFunction(void **, const void *function, char *, const char *name) {
  Lock lock;
  immortal<Names>()[function] = name;
}

REPLACES int __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return SUCCESS;
}

REPLACES int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pending = {grid, block, shared_bytes, stream};
  return SUCCESS;
}

REPLACES int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared_bytes = pending.shared_bytes;
  *stream = pending.stream;
  return SUCCESS;
}

REPLACES int cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments) {
  const char *name = name_of(function);
  // torch.cuda._sleep(cycles) takes as long here as on a card, so a test can queue work of a chosen length.
  if (strstr(name, "spin_kernel")) return launch({name, *static_cast<int64_t *>(arguments[0]) / CYCLES_PER_US});
  return launch({name, microseconds_for_threads(threads_in(grid, block))});
}

REPLACES int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments) {
  return cudaLaunchKernel(function, grid, block, arguments);
}

REPLACES int cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments);
}

REPLACES int cudaFuncGetAttributes(cudaFuncAttributes *attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return SUCCESS;
}

REPLACES int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  *blocks = 2;
  return SUCCESS;
}

REPLACES CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

REPLACES CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

REPLACES CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned, CUstream,
                                 void **, void **) {
  return launch_through_driver(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                               CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
}

REPLACES CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **, void **) {
  dim3 grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  dim3 block{config->blockDimX, config->blockDimY, config->blockDimZ};
  return launch_through_driver(function, grid, block, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx);
}
