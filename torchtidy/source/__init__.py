"""Places in the user's code, and what that code says."""
