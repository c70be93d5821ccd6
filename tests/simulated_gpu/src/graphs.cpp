// CUDA graphs: a graph is the list of kernels launched while it was captured. Waiting spoils a capture.
#include <cupti_runtime_cbid.h>
#include <driver_types.h>

#include "simulator.h"

using namespace simulator;

namespace {

using Graph = std::vector<Kernel>;

struct Capture {
  Graph *graph;  // null while there is no capture
  void *stream;
  unsigned long long id;
  bool is_spoiled;
} current;

}  // namespace

bool simulator::is_capturing() {
  Lock lock;
  return current.graph;
}

bool simulator::capture(const Kernel &kernel) {
  Lock lock;
  if (current.graph) current.graph->push_back(kernel);
  return current.graph;
}

bool simulator::invalidate_capture() {
  Lock lock;
  current.is_spoiled = true;
  return current.graph;
}

REPLACES int cudaStreamBeginCapture(void *stream) {
  Lock lock;
  current = {new Graph, stream, current.id + 1, false};
  return SUCCESS;
}

REPLACES int cudaStreamEndCapture(void *, Graph **graph) {
  Lock lock;
  *graph = current.graph;
  current.graph = nullptr;
  return current.is_spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

REPLACES int cudaStreamIsCapturing(void *stream, cudaStreamCaptureStatus *status) {
  Lock lock;
  *status = current.graph && stream == current.stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return SUCCESS;
}

REPLACES int cudaStreamGetCaptureInfo(void *stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                      Graph **graph) {
  Lock lock;
  if (id) *id = current.id;
  if (graph) *graph = current.graph;
  return cudaStreamIsCapturing(stream, status);
}

REPLACES int cudaGraphGetNodes(Graph *graph, void *, size_t *count) {
  *count = graph->size();
  return SUCCESS;
}

REPLACES int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
  *executable = graph;
  return SUCCESS;
}

REPLACES int cudaGraphLaunch(Graph *graph) {
  ApiCall call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
  for (const Kernel &kernel : *graph) run(kernel, call);
  return SUCCESS;
}
