from nnkit.compiler.debug.nonfinite import Ranges as Ranges  # noqa  # MOVED
from nnkit.compiler.debug.nonfinite import check_forward as check_forward  # MOVED
from nnkit.compiler.debug.nonfinite import check_backward as check_backward  # MOVED
