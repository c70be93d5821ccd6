"""FX passes, one per file, and the engine and compile backend that run them."""
