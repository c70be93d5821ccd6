"""One op graph for recordings and FX graphs, and the matchers that patterns and passes share."""
