"""Batched simulators, whose data are tensors that stay on their device. It loads torch."""
