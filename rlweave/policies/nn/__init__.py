"""Networks, distributions, losses and returns. They hold no state but weights."""
