"""One protocol for Atari, on every backend."""
