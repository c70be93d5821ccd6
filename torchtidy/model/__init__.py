"""What a run showed and what was concluded from it, as plain data."""
