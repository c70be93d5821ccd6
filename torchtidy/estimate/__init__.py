"""What a fix saves: from the timeline, by replay, and in pass benchmarks."""
