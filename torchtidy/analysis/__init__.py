"""From a run to ranked findings."""
