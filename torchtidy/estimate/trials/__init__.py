"""Replays of fixes that are a setting or an edit. Each module has `build(run, match) -> Trial`."""
