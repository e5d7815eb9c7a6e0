from nnkit.compiler.jaxprs import refresh_constants as refresh  # noqa  # MOVED
