"""The WebUI as a host: its model, its settings, its jobs and the functions that we wrap."""
