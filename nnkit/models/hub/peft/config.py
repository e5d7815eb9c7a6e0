"""peft's adapter_config.json. A key that changes results is followed, or refused by name."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nnkit import checks
from nnkit.errors import BadFileError, NNKitError, listing
from nnkit.models.hub.folders import ADAPTER_CONFIG
from nnkit.models.hub.repository import JsonObject

_NONE = type(None)
_NAMES = (list, _NONE)
_NAMES_OR_PATTERN = (str, *_NAMES)
# The keys that are followed, each with its types and its default.
FOLLOWED: dict[str, tuple[tuple[type, ...], object]] = {
    "peft_type": ((str,), "LORA"),
    "base_model_name_or_path": ((str, _NONE), None),
    "revision": ((str, _NONE), None),
    "task_type": ((str, _NONE), None),
    "auto_mapping": ((dict, _NONE), None),
    "r": ((int,), 8),
    "lora_alpha": ((int, float), 8),
    "lora_dropout": ((int, float), 0.0),
    "use_rslora": ((bool,), False),
    "rank_pattern": ((dict, _NONE), None),
    "alpha_pattern": ((dict, _NONE), None),
    "target_modules": (_NAMES_OR_PATTERN, None),
    "exclude_modules": (_NAMES_OR_PATTERN, None),
    "layers_to_transform": ((int, *_NAMES), None),
    "layers_pattern": (_NAMES_OR_PATTERN, None),
    "modules_to_save": (_NAMES, None),
    "bias": ((str,), "none"),
    "ensure_weight_tying": ((bool,), False),
    "init_lora_weights": ((bool, str), True),
}
# These change no result, or only beside a key that is refused. Any other key must be unset.
IGNORED = """
    peft_version inference_mode fan_in_fan_out runtime_config megatron_core qalora_group_size
    loftq_config eva_config corda_config astra_config lora_ga_config
""".split()
_CHOICES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none", "all", "lora_only"],
    # The other ways to start, such as PiSSA, also change the base's weights or the adapter's form.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
# The ends of the names of transformers' classes, by peft's `task_type`.
TASKS = {
    "CAUSAL_LM": ("ForCausalLM", "LMHeadModel"),
    "SEQ_2_SEQ_LM": ("T5ForConditionalGeneration", "BartForConditionalGeneration"),
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
}
# The modules that peft adds to `modules_to_save` for a task.
_CLASSIFIERS = ("classifier", "score", "pre_classifier")
HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ("qa_outputs",)}

MERGE_IN_PEFT = "Merge the adapter into its base with peft's merge_and_unload, and load the result."


def is_inside(name: str, modules: Iterable[str]) -> bool:
    """Whether a module or tensor is, or is inside, a module whose name ends in one of `modules`."""
    return any(f".{module}." in f".{name}." for module in modules)


def _selects(selector: str | list[str] | None, module: str) -> bool:
    """peft's choice of modules: a regular expression for the whole name, or a list of its ends."""
    if isinstance(selector, str):
        return re.fullmatch(selector, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in selector or ())


class LoraConfig:
    """The checked values of an adapter_config.json. `source` names the adapter in messages."""

    def __init__(self, source: str, values: JsonObject) -> None:
        self._values = {key: values.get(key, default) for key, (_, default) in FOLLOWED.items()}
        refused = [key for key, choices in _CHOICES.items() if self[key] not in choices]
        refused += [key for key in values if values[key] and key not in (*FOLLOWED, *IGNORED)]
        if refused:
            raise BadFileError(
                f"The adapter {source} has {refused[0]}={values[refused[0]]!r}, which nnkit does "
                f"not implement. {MERGE_IN_PEFT}"
            )
        try:
            self._check()
        except (NNKitError, re.error) as error:
            raise BadFileError(f"In {ADAPTER_CONFIG} of {source}: {error}") from None

    def _check(self) -> None:
        for key, (types, _) in FOLLOWED.items():
            if not isinstance(self[key], types):
                names = listing(kind.__name__ for kind in types)
                raise BadFileError(f"{key} must have one of the types {names}, got {self[key]!r}.")
        checks.rate(self["lora_dropout"], "lora_dropout")
        ranks, alphas = self["rank_pattern"] or {}, self["alpha_pattern"] or {}
        for rank in (self["r"], *ranks.values()):
            checks.integer("A rank", rank)
        for alpha in (self["lora_alpha"], *alphas.values()):
            checks.number("An alpha", alpha)
        selectors = [self["target_modules"], self["exclude_modules"], *self._layer_lists()]
        for pattern in (*ranks, *alphas, *(a for a in selectors if isinstance(a, str))):
            re.compile(pattern)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def _layer_lists(self) -> list[str]:
        names = self["layers_pattern"] or [r"[^.]+"]
        return [names] if isinstance(names, str) else names

    def saves(self, name: str) -> bool:
        """Whether a module or tensor is trained whole, as a copy of the base's."""
        return is_inside(
            name, [*(self["modules_to_save"] or ()), *HEADS.get(self["task_type"], ())]
        )

    def targets(self, module: str) -> bool | None:
        """Whether peft gives a module an adapter. None if that depends on peft's own defaults."""
        targets, layers = self["target_modules"], self["layers_to_transform"]
        if self.saves(module) or _selects(self["exclude_modules"], module):
            return False
        if targets in (None, "all-linear"):
            return None
        if isinstance(targets, str) or module in targets or layers in (None, []):
            return _selects(targets, module)
        found = (
            re.search(rf"(?:^|\.){name}\.(?P<n>\d+)\.", module) for name in self._layer_lists()
        )
        number = next((int(match["n"]) for match in found if match), None)
        return _selects(targets, module) and number in (
            layers if isinstance(layers, list) else [layers]
        )

    def _for_module(self, patterns: Mapping[str, Any] | None, module: str, default: str) -> Any:
        for pattern, value in (patterns or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        return self[default]

    def rank(self, module: str) -> int:
        return int(self._for_module(self["rank_pattern"], module, "r"))

    def alpha(self, module: str) -> float:
        """The alpha of `models.lora`, which is over the rank even where rsLoRA takes its root."""
        alpha = float(self._for_module(self["alpha_pattern"], module, "lora_alpha"))
        return alpha * math.sqrt(self.rank(module)) if self["use_rslora"] else alpha
