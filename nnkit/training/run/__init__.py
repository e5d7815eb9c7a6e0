"""The parts of the loop. They serve any step on any pytree."""
