"""The networks that engines can run. Each is described once, as calls to a tracer."""
