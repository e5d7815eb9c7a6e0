"""What `fit` and `loop` return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nnkit.callbacks.protocol import History
from nnkit.compiler.state import ModelState
from nnkit.display import plots
from nnkit.training.step.train_state import TrainState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `fit` and `loop` return. `history` has one value an epoch for each log."""

    train_state: TrainState
    history: History
    interrupted: bool = False
    _evaluated: Any = field(default=None, kw_only=True)

    @property
    def state(self) -> ModelState:
        """The state to evaluate: the average under `ema=`, lookahead or a schedule-free optimizer.

        After `loop` it is the step's pytree, and `train_state` is None.
        """
        return self.train_state.model_state if self._evaluated is None else self._evaluated

    def plot(self, *names: str) -> "Figure":
        """The curves of these logs, by default all, each beside its validation curve.

        It needs the `plot` extra.
        """
        return plots.curves(self.history, names)

    def __repr__(self) -> str:
        last = [
            f"{name}={values[-1]:.4g}"
            for name, values in self.history.items()
            if isinstance(values[-1], float)
        ]
        parts = [f"epochs={max(map(len, self.history.values()), default=0)}", *last]
        if self.interrupted:
            parts.append("interrupted")
        return f"Run({', '.join(parts)})"


class LoopRun(Run):
    """The `Run` of `loop`."""

    @property
    def state(self) -> Any:
        return self._evaluated
