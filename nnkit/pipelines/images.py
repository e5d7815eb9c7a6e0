"""Image classification."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.host import as_array
from nnkit.errors import BadFileError, BadTypeError, BadValueError, file_errors, import_extra
from nnkit.models.hub.checkpoint import Checkpoint
from nnkit.paths import local_path
from nnkit.pipelines.base import Pipeline, with_known_options
from nnkit.pipelines.batches import chunks, filled, most_rows, power_of_two
from nnkit.pipelines.items import listed, shown
from nnkit.pipelines.runner import Inputs
from nnkit.pipelines.scores import ranked
from nnkit.pipelines.tally import tally

_LONG_LIST = 50
_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.25  # of white, by which resampling may ring at an edge


def _is_one(value: Any) -> bool:
    is_array = getattr(value, "ndim", None) in (2, 3) and not hasattr(value, "columns")
    return is_array or isinstance(value, str | bytes | os.PathLike) or hasattr(value, "getbands")


def _as_bytes(pixels: np.ndarray, label: str) -> np.ndarray:
    """The values as uint8. The dtype alone says which value is white."""
    if pixels.dtype == np.uint8:
        return pixels
    is_integer = pixels.dtype.kind in "iu"
    white = 65535 if pixels.dtype == np.uint16 else 255 if is_integer else 1
    slack = 0 if is_integer else _OVERSHOOT
    values = pixels.astype(np.float32)
    if not (values.min() >= -slack and values.max() <= white + slack):
        raise BadValueError(
            f"{label} holds {pixels.dtype} from {values.min():g} to {values.max():g}, where black "
            f"is 0 and white is {white}. Divide by your value of white, such as 255, or convert to "
            "uint8 or uint16. Pass plain pixels: the pipeline normalizes them itself."
        )
    return np.round(np.clip(values * (255 / white), 0, 255)).astype(np.uint8)


def _pixels(value: object, label: str) -> np.ndarray:
    pixels = np.asarray(as_array(label, value))
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise BadValueError(
            f"{label} must have the shape (height, width) or (height, width, channels), with 1, 3 "
            f"or 4 channels; got {pixels.shape}. Pass several gray images as a list."
        )
    return _as_bytes(pixels[..., 0] if pixels.shape[2] == 1 else pixels, label)


def _deep_pixels(picture: Any, file_format: str | None, label: str) -> np.ndarray:
    """Those of a gray image of more than 8 bits, which PIL's own conversion would clip."""
    values = np.asarray(picture)
    if file_format in ("PNG", "PPM") and picture.mode == "I":  # 16 bits, which PIL has widened
        values = values.astype(np.uint16)
    is_clear = values == picture.info.get("transparency", np.nan)
    return np.where(is_clear, np.uint8(255), _pixels(values, label))


def _picture(value: Any, label: str) -> Any:
    """An upright RGB image of PIL's, with what is transparent laid over white."""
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
        picture = import_extra("PIL.ImageOps", "pipelines").exif_transpose(value)
        if picture.mode.startswith(("I", "F")):
            picture = pil.fromarray(_deep_pixels(picture, value.format, label))
    elif hasattr(value, "shape"):
        picture = pil.fromarray(_pixels(value, label))
    else:
        raise BadTypeError(f"{label} must be an array, a PIL image or a path, got {shown(value)}.")
    if picture.has_transparency_data:
        white = pil.new("RGBA", picture.size, "white")
        picture = pil.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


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
        score = self._scoring(function_to_apply)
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
