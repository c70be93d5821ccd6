"""Emits the batched form of repeated work, for the three batching passes."""
