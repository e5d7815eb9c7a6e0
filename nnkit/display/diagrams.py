from nnkit.display.summaries import Diagram as Diagram  # noqa  # MOVED
from nnkit.display.summaries import flowchart as flowchart  # noqa  # MOVED
from nnkit.display.summaries import diagram as diagram  # noqa  # MOVED
