// NCCL for a world of one rank, where every collective is a copy. Each launches the kernel that it would
// in a larger world, so that traces have communication in them.
#include "simulator.h"

using namespace simulator;

namespace {

constexpr int INVALID_USAGE = 5;                                     // ncclInvalidUsage
constexpr size_t ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t

int collective(const char *name, const void *from, void *to, size_t count, int type) {
  size_t bytes = count * ELEMENT_BYTES[type];
  copy_contents(to, from, bytes);
  return launch({name, 10 + bytes / 1e5});
}

}  // namespace

REPLACES int ncclCommInitRank(void **communicator, int ranks) {
  *communicator = new char;
  return ranks == 1 ? SUCCESS : INVALID_USAGE;
}

REPLACES int ncclCommInitRankConfig(void **communicator, int ranks) { return ncclCommInitRank(communicator, ranks); }

REPLACES int ncclCommGetAsyncError(void *, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

REPLACES int ncclCommCount(void *, int *ranks) {
  *ranks = 1;
  return SUCCESS;
}

REPLACES int ncclCommUserRank(void *, int *rank) {
  *rank = 0;
  return SUCCESS;
}

REPLACES int ncclAllReduce(const void *from, void *to, size_t count, int type) {
  return collective("ncclDevKernel_AllReduce_Sum_f32_RING_LL", from, to, count, type);
}

REPLACES int ncclAllGather(const void *from, void *to, size_t count, int type) {
  return collective("ncclDevKernel_AllGather_RING_LL", from, to, count, type);
}

REPLACES int ncclReduceScatter(const void *from, void *to, size_t count, int type) {
  return collective("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", from, to, count, type);
}

REPLACES int ncclBroadcast(const void *from, void *to, size_t count, int type) {
  return collective("ncclDevKernel_Broadcast_RING_LL", from, to, count, type);
}

REPLACES int ncclBcast(void *buffer, size_t count, int type) { return ncclBroadcast(buffer, buffer, count, type); }
