"""What a live run shows and its events cannot: loaders, optimizers, compilations."""
