"""Which output of a model gets which loss, weight and metrics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nnkit import losses
from nnkit.errors import BadValueError, listing, suggestion
from nnkit.training.objective.measures import Measure, measure

OutputKey = str | int | None  # in the model's dict or tuple; None stands for the whole


def output_keys(outputs: object) -> list[OutputKey]:
    """The keys of a dict of outputs, the places in a tuple of them, and none for a single one."""
    if isinstance(outputs, Mapping):
        return list(outputs)
    return list(range(len(outputs))) if isinstance(outputs, tuple | list) else []


def part_of(outputs: Any, key: OutputKey) -> Any:
    return outputs if key is None else outputs[key]


def by_output(option: str, given: Any, keys: Collection[OutputKey]) -> dict[OutputKey, object]:
    """A dict or a sequence with entries for some outputs, as a new dict."""
    entries = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    for key in entries:
        if key not in keys:
            raise BadValueError(
                f"{option} names {key!r}, which is not an output. {suggestion(key, keys)}"
            )
    return entries


def losses_by_output(loss: object, keys: Sequence[OutputKey]) -> dict[OutputKey, Measure]:
    """One built-in loss serves each of several outputs. One of the user's gets them all at once."""
    if loss is None:
        return {}
    if isinstance(loss, Mapping | tuple | list):
        specs = by_output("loss", loss, keys)
        return {key: measure(spec, "loss") for key, spec in specs.items() if spec is not None}
    shared = measure(loss, "loss")
    if keys and shared.is_ours and shared.function is not losses.margin_ranking:
        return dict.fromkeys(keys, shared)
    return {None: shared}


def _named_metrics(specs: object) -> dict[str, Measure]:
    if isinstance(specs, Mapping):
        return {str(name): measure(spec, "metric") for name, spec in specs.items()}
    listed = specs if isinstance(specs, tuple | list) else [specs]
    metrics = [measure(spec, "metric") for spec in listed]
    names = [metric.name for metric in metrics]
    if len(set(names)) < len(names):
        raise BadValueError(
            f"Two metrics have one name: {listing(names)}. "
            "Name them in a dict, as metrics={name: metric}."
        )
    return dict(zip(names, metrics, strict=True))


def metrics_by_output(
    metrics: object, keys: Sequence[OutputKey], with_loss: Collection[OutputKey]
) -> dict[OutputKey, dict[str, Measure]]:
    """Metrics that are not given by output serve each output that has a loss."""
    if keys and isinstance(metrics, Mapping):
        specs = by_output("metrics", metrics, keys)
        return {key: _named_metrics(spec) for key, spec in specs.items()}
    return dict.fromkeys(with_loss or [None], _named_metrics(metrics or ()))
