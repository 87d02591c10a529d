"""Readings from a node's GPUs. `pynvml` is imported only on the sampling thread."""
