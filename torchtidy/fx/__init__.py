"""Rewriting FX graphs: reading them as op graphs, editing those safely, and writing them back."""
