"""Where the time of a step goes, and what taking work out of it would save."""
