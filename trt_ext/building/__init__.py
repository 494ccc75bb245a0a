"""Making engines, in worker processes."""
