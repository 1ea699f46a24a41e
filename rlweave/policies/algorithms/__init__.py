"""One file for each algorithm, written from public names alone."""
