"""A run as arrays: what the store hands to the analytics. No SQL and no HTTP."""
