"""Optional speed. Everything else works without this package."""
