"""Code that replaces other code: noticing another extension's, and installing our own."""
