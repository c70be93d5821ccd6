"""Emits the batched form of repeated work, for `vectorize-loop`, `batch-chunk-ops` and `batch-linears`."""
