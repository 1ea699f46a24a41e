"""Gymnasium's environments, single or vector, in this process or in workers."""
