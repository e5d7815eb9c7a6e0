from nnkit.display.summaries import Diagram as Diagram  # noqa  # MOVED
from nnkit.display.summaries import flowchart as flowchart  # MOVED
from nnkit.display.summaries import diagram as diagram  # MOVED
