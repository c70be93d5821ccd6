// cuFFT: one kernel for each transform, and no workspace.
#include "simulator.h"

using namespace simulator;

REPLACES int cufftXtMakePlanMany(int, int, void *, void *, long, long, int, void *, long, long, int, long,
                                 size_t *workspace_bytes) {
  *workspace_bytes = 0;
  return SUCCESS;
}

REPLACES int cufftXtExec() { return launch({"regular_fft", 10}); }
