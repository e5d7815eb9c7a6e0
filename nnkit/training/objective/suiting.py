"""Suiting a loss to the end of the model, and a metric to both: logits or probabilities."""

from nnkit import losses
from nnkit.compiler.passes.logits import BINARY, CATEGORICAL, Ending
from nnkit.errors import BadValueError
from nnkit.training.objective.measures import (
    BINARY_LOSSES,
    BUILT_IN_LOSSES,
    CATEGORICAL_LOSSES,
    MARGIN_LOSSES,
    Measure,
)


def _squashes_for(loss: Measure) -> tuple[str, ...]:
    """The functions that a built-in loss applies to its logits, if it takes logits."""
    if loss.function in CATEGORICAL_LOSSES:
        return CATEGORICAL
    if loss.function is losses.dice:
        return BINARY if loss.setting("multilabel") else CATEGORICAL
    return BINARY if loss.function in BINARY_LOSSES else ()


def _ambiguous(loss: Measure, end: Ending) -> BadValueError:
    squashes = _squashes_for(loss)
    if loss.setting("from_logits") is None:
        fix = (
            "Give one of nk.losses, with options by functools.partial; or give your function a parameter "
            "from_logits=True to get the logits, or from_logits=False to get the probabilities."
        )
    elif squashes and end.squash not in squashes:
        fix = f"It suits a model that ends in {squashes[0]}, or in no activation."
    else:
        fix = (
            f"End the model with {end.squash} over the last axis (axis=-1), drop that layer, or "
            "pass functools.partial(loss, from_logits=False)."
        )
    return BadValueError(
        f"The output comes from the {end.squash} of layer {end.step}, and the loss {loss.name} "
        f"might take it for logits. {fix}"
    )


def suited_loss(loss: Measure, end: Ending | None) -> Measure:
    """Decide whether a loss gets the output or the logits, or raise if nothing says."""
    if loss.function is losses.dice and end and end.squash in BINARY:  # as for its one channel
        loss = Measure(loss.function, {"multilabel": True, **loss.options})
    squashes = _squashes_for(loss)
    if end is None or (loss.is_ours and not squashes):
        return loss
    from_logits = loss.setting("from_logits")
    wants_these_logits = end.squash in squashes if squashes else from_logits is True
    if end.direct and wants_these_logits:
        return Measure(loss.function, {**loss.options, "from_logits": True}, on_logits=True)
    if end.squash == "log_softmax" and squashes != BINARY and from_logits is not False:
        return loss  # log-probabilities are logits
    if from_logits is False and not (squashes and end.squash.startswith("log_")):
        return loss
    raise _ambiguous(loss, end)


def _gives_logits(loss: Measure | None, end: Ending | None) -> bool:
    if end is not None:
        return end.direct or end.squash == "log_softmax"
    return loss is None or loss.setting("from_logits") is not False


def _is_multilabel_dice(loss: Measure | None) -> bool:
    return loss is not None and loss.function is losses.dice and loss.setting("multilabel")


def _is_multilabel(loss: Measure | None, end: Ending | None) -> bool:
    function = loss.function if loss else None
    if function in BINARY_LOSSES + MARGIN_LOSSES or _is_multilabel_dice(loss):
        return True
    return end is not None and end.squash in BINARY and function not in CATEGORICAL_LOSSES


def suited_metric(metric: Measure, loss: Measure | None, end: Ending | None) -> Measure:
    """Set the options that a metric has and the user left open, to suit the loss and the output."""
    if metric.function in BUILT_IN_LOSSES:
        metric = suited_loss(metric, end)
    defaults = {
        "from_logits": _gives_logits(loss, end),
        "multilabel": _is_multilabel(loss, end),
        "ignore_index": loss.setting("ignore_index") if loss else None,
    }
    options = {option: value for option, value in defaults.items() if option in metric.parameters}
    options.update(metric.options)
    on_logits = bool(end and end.direct and options.get("from_logits"))
    return Measure(metric.function, options, on_logits, is_metric=True)
