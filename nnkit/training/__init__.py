"""Training and evaluation. Start at `fit.py`, and go on to `loop.py`:

    fit:   loss= -> an objective;  data -> batches;  objective + optimizer -> step;  run the loop
    loop:  for each span of steps: run it, check it, log, call back, checkpoint

A step logs sums, not means, so that every example counts once (`sums.py`). A span is the steps that
share one compiled call (`spans.py`).
"""
