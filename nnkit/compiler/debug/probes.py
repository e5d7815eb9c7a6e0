from nnkit.compiler.debug.nonfinite import record_ranges as observe  # noqa  # MOVED
from nnkit.compiler.debug.nonfinite import zero_probes as probes_for  # noqa  # MOVED
from nnkit.compiler.debug.nonfinite import nonfinite_flags as spoiled  # noqa  # MOVED
from nnkit.compiler.debug.nonfinite import call_on_host as judged  # noqa  # MOVED
from nnkit.compiler.debug.nonfinite import with_nonfinite_checks as debugged  # noqa  # MOVED
