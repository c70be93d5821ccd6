"""`optimize` and the `torch.compile` backend."""
