"""The built-in patterns, one per file. They are discovered, never imported by name."""
