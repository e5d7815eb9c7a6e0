from nnkit.compiler.state import by_path as by_path  # noqa  # MOVED
