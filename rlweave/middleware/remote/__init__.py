"""Collecting and evaluating on Ray workers."""
