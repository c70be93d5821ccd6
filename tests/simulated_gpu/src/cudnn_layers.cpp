// cuDNN's older API, through which torch runs batch norm and recurrent layers: one kernel for each call.
#include <algorithm>

#include "simulator.h"

using namespace simulator;

namespace {

struct Tensor {
  int type;
  std::vector<int> sizes;
};

// Where each weight lies in the one buffer that holds them all, which torch asks in order to make views of it.
struct Recurrent {
  int gates, directions, type, inputs, hidden, outputs, layers;

  size_t element_bytes() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }  // float, double, or a half
  int matrices() const { return 2 * gates + (outputs != hidden); }

  // A cell is one direction of one layer. Its matrices act on its input, then on its state, then project.
  int rows(int matrix) const { return matrix < 2 * gates ? hidden : outputs; }
  int columns(int cell, int matrix) const {
    if (matrix >= gates) return matrix < 2 * gates ? outputs : hidden;
    return cell < directions ? inputs : directions * outputs;
  }

  // All the matrices come first, and then all the biases.
  size_t matrix_offset(int cell, int matrix) const {
    size_t elements = 0;
    for (int earlier = 0; earlier < cell * matrices() + matrix; earlier++)
      elements += size_t(rows(earlier % matrices())) * columns(earlier / matrices(), earlier % matrices());
    return elements * element_bytes();
  }
  size_t bias_offset(int cell, int matrix) const {
    return matrix_offset(layers * directions, 0) + (cell * 2 * gates + matrix) * hidden * element_bytes();
  }
};

int launch_over(const char *name, const Tensor *input) {
  double elements = 1;
  for (int size : input->sizes) elements *= size;
  return launch({name, microseconds_for_threads(elements / 4)});
}

int no_bytes(size_t *bytes) {
  *bytes = 0;
  return SUCCESS;
}

constexpr double RECURRENT_US = 50;

}  // namespace

REPLACES int cudnnCreateTensorDescriptor(Tensor **tensor) {
  *tensor = new Tensor;
  return SUCCESS;
}

REPLACES int cudnnDestroyTensorDescriptor(Tensor *tensor) {
  delete tensor;
  return SUCCESS;
}

REPLACES int cudnnSetTensorNdDescriptor(Tensor *tensor, int type, int rank, const int *sizes) {
  *tensor = {type, {sizes, sizes + rank}};
  return SUCCESS;
}

REPLACES int cudnnGetTensorNdDescriptor(Tensor *tensor, int room, int *type, int *rank, int *sizes) {
  *type = tensor->type;
  *rank = tensor->sizes.size();
  std::copy_n(tensor->sizes.begin(), std::min(room, *rank), sizes);
  return SUCCESS;
}

// Batch norm

REPLACES int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *, int, int, void *, void *, void *,
                                                                      void *, void *, size_t *bytes) {
  return no_bytes(bytes);
}

REPLACES int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *, int, int, void *, void *, void *, void *,
                                                               void *, void *, void *, size_t *bytes) {
  return no_bytes(bytes);
}

REPLACES int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *, int, int, void *, void *, size_t *bytes) {
  return no_bytes(bytes);
}

REPLACES int cudnnBatchNormalizationForwardInference(void *, int, void *, void *, Tensor *input) {
  return launch_over("cudnn::bn_fw_inf_1C11_kernel_NCHW", input);
}

REPLACES int cudnnBatchNormalizationForwardTrainingEx(void *, int, int, void *, void *, Tensor *input) {
  return launch_over("cudnn::bn_fw_tr_1C11_kernel_NCHW", input);
}

REPLACES int cudnnBatchNormalizationBackwardEx(void *, int, int, void *, void *, void *, void *, Tensor *input) {
  return launch_over("cudnn::bn_bw_1C11_kernel_new", input);
}

// Recurrent layers

REPLACES int cudnnDropoutGetStatesSize(void *, size_t *bytes) {
  *bytes = 1024;
  return SUCCESS;
}

REPLACES int cudnnCreateRNNDescriptor(Recurrent **network) {
  *network = new Recurrent{};
  return SUCCESS;
}

REPLACES int cudnnDestroyRNNDescriptor(Recurrent *network) {
  delete network;
  return SUCCESS;
}

REPLACES int cudnnSetRNNDescriptor_v8(Recurrent *network, int, int cell_kind, int, int is_bidirectional, int, int type,
                                      int, int, int inputs, int hidden, int projected, int layers) {
  constexpr int GATES[] = {1, 1, 4, 3};  // ReLU, tanh, LSTM, GRU
  *network = {GATES[cell_kind], 1 + is_bidirectional, type, inputs, hidden, projected ? projected : hidden, layers};
  return SUCCESS;
}

REPLACES int cudnnGetRNNWeightSpaceSize(void *, Recurrent *network, size_t *bytes) {
  *bytes = network->bias_offset(network->layers * network->directions, 0);
  return SUCCESS;
}

REPLACES int cudnnGetRNNWeightParams(void *, Recurrent *network, int cell, size_t, char *buffer, int matrix,
                                     Tensor *weight, void **weight_address, Tensor *bias, void **bias_address) {
  if (weight) *weight = {network->type, {1, network->rows(matrix), network->columns(cell, matrix)}};
  if (weight_address) *weight_address = buffer + network->matrix_offset(cell, matrix);
  if (bias) *bias = {network->type, {1, network->hidden, 1}};
  if (bias_address) *bias_address = buffer + network->bias_offset(cell, matrix);
  return SUCCESS;
}

REPLACES int cudnnGetRNNTempSpaceSizes(void *, void *, int, void *, size_t *workspace_bytes, size_t *reserve_bytes) {
  if (reserve_bytes) *reserve_bytes = 0;
  return no_bytes(workspace_bytes);
}

REPLACES int cudnnRNNForward() { return launch({"cudnn_rnn_forward", RECURRENT_US}); }
REPLACES int cudnnRNNBackwardData_v8() { return launch({"cudnn_rnn_backward_data", RECURRENT_US}); }
REPLACES int cudnnRNNBackwardWeights_v8() { return launch({"cudnn_rnn_backward_weights", RECURRENT_US}); }
