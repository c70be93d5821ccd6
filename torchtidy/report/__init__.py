"""The report, its stored form and its renderers."""
