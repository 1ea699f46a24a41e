"""One pipeline in several processes, which train the same weights on their own data."""
