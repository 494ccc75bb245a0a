"""Torch modules with the WebUI's names and arithmetic, to compare engines with outside it."""
