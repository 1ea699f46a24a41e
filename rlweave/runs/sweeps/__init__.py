"""Many seeds, and a search over config values. Tune's trials import this, so it has no torch."""
