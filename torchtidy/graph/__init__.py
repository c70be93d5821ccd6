"""One op graph for recorded steps and FX graphs, and the questions that every matcher asks of it."""
