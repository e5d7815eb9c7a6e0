from nnkit.compiler.state import by_path as by_path  # MOVED
