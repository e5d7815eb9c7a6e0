"""Which output of a model gets which loss, weight and metrics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nnkit.errors import BadValueError, listing, suggestion
from nnkit.metrics.host import OnHost
from nnkit.training.objective.measures import TUPLE_LOSSES, Measure, measure

OutputKey = str | int | None  # in the model's dict or tuple; None stands for the whole
Metrics = dict[str, Measure | OnHost]
STEP_LOGS = ("learning_rate", "gradient_norm")  # asked for as metrics, and given by the step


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
    if keys and shared.is_ours and shared.function not in TUPLE_LOSSES:
        return dict.fromkeys(keys, shared)
    return {None: shared}


def without_step_logs(
    metrics: object, keys: Collection[OutputKey]
) -> tuple[object, dict[str, str]]:
    """The metrics of outputs, and by log name those that are among `STEP_LOGS`."""
    step_logs: dict[str, str] = {}

    def is_step_log(spec: object) -> bool:
        return isinstance(spec, str) and spec in STEP_LOGS

    def rest(specs: object) -> object:
        if isinstance(specs, Mapping):
            named = {name: spec for name, spec in specs.items() if is_step_log(spec)}
            step_logs.update({spec if name in keys else name: spec for name, spec in named.items()})
            return {name: rest(spec) for name, spec in specs.items() if name not in named}
        if isinstance(specs, tuple | list):
            step_logs.update({spec: spec for spec in specs if is_step_log(spec)})
            return [spec for spec in specs if not is_step_log(spec)]
        return rest([specs]) if is_step_log(specs) else specs

    return rest(metrics), step_logs


def _metric(spec: object) -> Measure | OnHost:
    return spec if isinstance(spec, OnHost) else measure(spec, "metric", STEP_LOGS)


def _named_metrics(specs: object) -> Metrics:
    if isinstance(specs, Mapping):
        return {str(name): _metric(spec) for name, spec in specs.items()}
    listed = specs if isinstance(specs, tuple | list) else [specs]
    metrics = [_metric(spec) for spec in listed]
    names = [one.__name__ if isinstance(one, OnHost) else one.name for one in metrics]
    if len(set(names)) < len(names):
        raise BadValueError(
            f"Two metrics have one name: {listing(names)}. "
            "Name them in a dict, as metrics={name: metric}."
        )
    return dict(zip(names, metrics, strict=True))


def _can_read_all(spec: object) -> bool:
    """Whether it is a function of the user's, which may take a tree of outputs."""
    if not callable(spec):
        return False
    metric = _metric(spec)
    return isinstance(metric, OnHost) or not metric.is_ours


def metrics_by_output(
    metrics: object, keys: Sequence[OutputKey], with_loss: Collection[OutputKey]
) -> dict[OutputKey, Metrics]:
    """A list serves each output that has a loss. In a dict, any other name is of a metric of all."""
    if not (keys and isinstance(metrics, Mapping)):
        return dict.fromkeys(with_loss or [None], _named_metrics(metrics or ()))
    of_all = {
        name: spec for name, spec in metrics.items() if name not in keys and _can_read_all(spec)
    }
    of_one = {name: spec for name, spec in metrics.items() if name not in of_all}
    specs = {None: of_all, **by_output("metrics", of_one, keys)}
    return {key: _named_metrics(spec) for key, spec in specs.items()}
