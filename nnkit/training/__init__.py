"""Training and evaluation. Start at `fit.py`, and go on to `loop.py`:

    fit:   loss= -> an objective;  data -> batches;  objective + optimizer -> step;  run the loop
    loop:  for each span of steps: run it, check it, log, call back, checkpoint

One step goes through `Loop._run_span` (`loop.py`), `LoopStep._span` (`spans.py`),
`TrainingStep.__call__` (`step.py`) and the `__call__` of an objective (`objective/`).

A span is the steps that share one compiled call. A stack is their batches, as one array for each
leaf. A step logs sums, not means, so that every example counts once (`sums.py`).
"""
