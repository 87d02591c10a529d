"""Logs that already exist, read into runs."""
