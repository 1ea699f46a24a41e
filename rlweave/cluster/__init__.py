"""Running on several processes and machines."""
