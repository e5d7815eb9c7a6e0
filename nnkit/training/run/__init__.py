"""What a run keeps between steps: checkpoints, events and signals."""
