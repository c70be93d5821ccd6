"""The ranks of a job: each reduced on its own, and then merged."""
