"""Serving the calls of a live torch network with engines."""
