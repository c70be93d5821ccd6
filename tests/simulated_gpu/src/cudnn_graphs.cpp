// cuDNN's graph API, through which torch runs convolutions and fused attention: one kernel for each graph.
// A descriptor is a bag of attributes. Every graph has one engine, which needs no workspace.
#include <cudnn_graph.h>

#include <map>

#include "simulator.h"

using namespace simulator;

namespace {

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> attributes;  // those of 64 bits an element
  bool is_half = false;                                                    // of a tensor
  Kernel kernel{};  // of a graph, and of the heuristic, the configuration and the plan made from it

  Descriptor &child(cudnnBackendAttributeName_t name) { return *reinterpret_cast<Descriptor *>(attributes[name][0]); }

  double elements() {
    double product = 1;
    for (int64_t size : attributes[CUDNN_ATTR_TENSOR_DIMENSIONS]) product *= size;
    return product;
  }
};

Kernel convolution(const char *name, Descriptor &weight, Descriptor &output) {
  double per_output = weight.elements() / weight.attributes[CUDNN_ATTR_TENSOR_DIMENSIONS][0];
  return {name, microseconds_for_products(output.elements() * per_output, weight.is_half)};
}

Kernel kernel_of(Descriptor &graph) {
  for (int64_t address : graph.attributes[CUDNN_ATTR_OPERATIONGRAPH_OPS]) {
    Descriptor &op = *reinterpret_cast<Descriptor *>(address);
    if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
      return convolution("cudnn_fprop_implicit_gemm", op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W),
                         op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y));
    if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
      return convolution("cudnn_dgrad_implicit_gemm", op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W),
                         op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY));
    if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)
      return convolution("cudnn_wgrad_implicit_gemm", op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW),
                         op.child(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY));
  }
  return {"cudnn_generated_sdpa", 20};
}

Descriptor &as_descriptor(const void *pointer) { return *static_cast<Descriptor *>(const_cast<void *>(pointer)); }

}  // namespace

REPLACES cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new char);
  return CUDNN_STATUS_SUCCESS;
}

// Descriptors refer to each other, and torch caches them, so none is ever freed.
REPLACES cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void **descriptor) {
  *descriptor = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

REPLACES cudnnStatus_t cudnnBackendSetAttribute(void *pointer, cudnnBackendAttributeName_t name,
                                                cudnnBackendAttributeType_t type, int64_t count, const void *values) {
  Descriptor &descriptor = as_descriptor(pointer);
  auto words = static_cast<const int64_t *>(values);
  if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
    descriptor.attributes[name].assign(words, words + count);
  if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) {
    auto data_type = *static_cast<const cudnnDataType_t *>(values);
    descriptor.is_half = data_type == CUDNN_DATA_HALF || data_type == CUDNN_DATA_BFLOAT16;
  }
  if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS)
    descriptor.kernel = kernel_of(descriptor);
  else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && count && descriptor.child(name).kernel.name)
    descriptor.kernel = descriptor.child(name).kernel;
  return CUDNN_STATUS_SUCCESS;
}

REPLACES cudnnStatus_t cudnnBackendGetAttribute(void *const pointer, cudnnBackendAttributeName_t name,
                                                cudnnBackendAttributeType_t type, int64_t room, int64_t *count,
                                                void *values) {
  bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  if (count) *count = is_engine || is_number;  // notes and knobs are empty lists
  if (!room || !values) return CUDNN_STATUS_SUCCESS;
  if (is_engine) as_descriptor(*static_cast<void **>(values)).kernel = as_descriptor(pointer).kernel;
  if (type == CUDNN_TYPE_INT32) *static_cast<int32_t *>(values) = 0;
  if (type == CUDNN_TYPE_INT64) *static_cast<int64_t *>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return CUDNN_STATUS_SUCCESS;
}

REPLACES cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, void *plan, void *) {
  return cudnnStatus_t(launch(as_descriptor(plan).kernel));
}
