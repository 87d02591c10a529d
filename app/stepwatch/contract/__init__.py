"""What crosses the wire. Standard library only, since the client imports it."""
