from nnkit.generation.logits_processors import Process as Process  # MOVED
