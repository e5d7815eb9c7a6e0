from nnkit.generation.params import MOST_BEAMS as MOST_BEAMS  # MOVED
from nnkit.generation.params import MOST_NEW_TOKENS as MOST_NEW_TOKENS  # MOVED
from nnkit.generation.params import SamplingParams as Rules  # noqa  # MOVED
from nnkit.generation.params import limited as limited  # MOVED
from nnkit.generation.params import sampling_params as checked_rules  # noqa  # MOVED
