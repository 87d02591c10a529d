"""The HTTP server: routes, pages, access and background work."""
