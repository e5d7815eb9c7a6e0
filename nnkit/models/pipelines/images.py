"""Image classification."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.host import as_array
from nnkit.errors import BadFileError, BadTypeError, BadValueError, file_errors, import_extra
from nnkit.models.pipelines.base import Pipeline, with_known_options
from nnkit.models.pipelines.batches import chunks, filled, most_rows, power_of_two
from nnkit.models.pipelines.checkpoint import Checkpoint
from nnkit.models.pipelines.items import listed, shown
from nnkit.models.pipelines.runner import Inputs
from nnkit.models.pipelines.scores import ranked, scoring
from nnkit.models.pipelines.tally import tally
from nnkit.paths import local_path

_LONG_LIST = 50
_CHANNELS = (1, 3, 4)


def _is_one(value: Any) -> bool:
    is_array = getattr(value, "ndim", None) in (2, 3) and not hasattr(value, "columns")
    return is_array or isinstance(value, str | bytes | os.PathLike) or hasattr(value, "getbands")


def _as_bytes(pixels: np.ndarray, label: str) -> np.ndarray:
    """The values as uint8. Floats and bools that stay within 1 count as shares of white."""
    if pixels.dtype == np.uint16 and pixels.max() > 255:
        return np.round(pixels / 257).astype(np.uint8)
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise BadValueError(
            f"{label} has values from {pixels.min():g} to {pixels.max():g}. Pass pixels from 0 to "
            "255, or floats from 0 to 1: the pipeline normalizes them itself."
        )
    if pixels.dtype.kind in "iu":
        return pixels.astype(np.uint8)
    values = pixels.astype(np.float32)
    return np.round(values * 255 if values.max() <= 1 else values).astype(np.uint8)


def _pixels(value: object, label: str) -> np.ndarray:
    pixels = np.asarray(as_array(label, value))
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in (1, 3):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise BadValueError(
            f"{label} must have the shape (height, width) or (height, width, channels), with 1, 3 "
            f"or 4 channels; got {pixels.shape}. Pass several gray images as a list."
        )
    return _as_bytes(pixels[..., 0] if pixels.shape[2] == 1 else pixels, label)


def _picture(value: Any, label: str) -> Any:
    """An upright RGB image of PIL's."""
    pil = import_extra("PIL.Image", "pipelines")
    if isinstance(value, str | os.PathLike):
        path = local_path(value)
        label = f"{label} ({path})"
        with file_errors("read", path):
            value = path.read_bytes()
    if isinstance(value, bytes):
        try:
            value = pil.open(io.BytesIO(value))
            value.load()
        except (OSError, ValueError, pil.DecompressionBombError) as error:
            raise BadFileError(f"{label} is damaged, or is no image: {error}") from None
    if isinstance(value, pil.Image):
        value = import_extra("PIL.ImageOps", "pipelines").exif_transpose(value)
        if not value.mode.startswith(("I", "F")):  # which PIL would clip to 8 bits
            return value.convert("RGB")
    elif not hasattr(value, "shape"):
        raise BadTypeError(f"{label} must be an array, a PIL image or a path, got {shown(value)}.")
    return pil.fromarray(_pixels(value, label)).convert("RGB")


class ImageClassification(Pipeline):
    task = "image-classification"
    _heads = ("ForImageClassification",)
    _output_axes = ("batch", "classes")
    _classifiers = (task,)

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> object:
        return checkpoint.image_processor

    def _needed_inputs(self) -> tuple[str, ...]:
        return ("images",)

    def _prepared(self, images: Sequence[object], places: Sequence[int]) -> list[np.ndarray]:
        pictures = [_picture(images[place], f"Image {place}") for place in places]
        if self._checkpoint.config.get("num_channels") == 1:
            pictures = [picture.convert("L") for picture in pictures]
        tables = [self._checkpoint.image_processor(picture) for picture in pictures]
        arrays = [np.moveaxis(table["pixel_values"][0], 0, -1) for table in tables]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise BadValueError(
                f"The image processor leaves these images in several shapes, {sorted(shapes)}. "
                "Resize them to one, or pass them one by one."
            )
        return [array.astype(np.float32) for array in arrays]

    def encode(self, images: Any, /) -> Inputs:
        """The model's input for `fit` or `predict`: resized, normalized, and channels last."""
        items = listed(images, "an image", _is_one)[0]
        if not items:
            return {"images": self.encode(np.zeros((8, 8, 3), np.uint8))["images"][:0]}
        return {"images": np.stack(self._prepared(items, range(len(items))))}

    @with_known_options
    def __call__(
        self,
        images: Any,
        /,
        *,
        top_k: int | None = 5,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each image, the `top_k` of `{"label", "score"}`, or all of them for None."""
        assert self.labels is not None
        count = None if top_k is None else checks.integer("top_k", top_k)
        score = scoring(function_to_apply, self._graph, self._checkpoint.config, len(self.labels))
        items, single = listed(images, "an image", _is_one)
        size = most_rows(batch_size, 8, 64)
        batches = chunks(range(len(items)), size)

        def inputs(places: list[int]) -> Inputs:
            rows = min(power_of_two(len(items)), size)
            return {"images": np.stack(filled(self._prepared(items, places), rows))}

        answers = []
        with tally(self.task, len(items), "images", long=_LONG_LIST, progress=progress) as reach:
            for places, logits in zip(batches, self._runner(map(inputs, batches)), strict=True):
                answers += [ranked(score(row), self.labels, count) for row in logits[: len(places)]]
                reach(len(answers))
        return answers[0] if single else answers
