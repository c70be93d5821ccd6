"""Everything that needs a real GPU, as `make test-cuda` runs it. docs/gpu.md describes the checks."""
