"""The HTTP server: an ASGI app with a router for each dialect."""
