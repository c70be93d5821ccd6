"""From a trace, a live loop or the ranks of a job to a report."""
