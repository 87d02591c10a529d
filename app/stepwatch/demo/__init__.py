"""A small real training job that reports to a server."""
