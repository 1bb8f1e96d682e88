"""Sockets, and the HTTP server that listens on them."""
