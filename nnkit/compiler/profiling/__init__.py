"""What each layer costs: FLOPs from the jaxpr, bytes from XLA's program, and time from its events."""
