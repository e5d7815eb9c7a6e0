"""Images as an input: from arrays, files and PIL images to batches of normalized pixels."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkit.compiler.host import as_array
from nnkit.errors import BadFileError, BadTypeError, BadValueError, import_extra
from nnkit.pipelines.base import Assets, Pipeline, as_list, read_file, shown
from nnkit.pipelines.batching import ModelInputs, ModelOutputs, chunks, next_power_of_two, pad_batch

T = TypeVar("T")
PilImage: TypeAlias = Any

_BATCH_SIZES = (8, 64)  # on CPU, and on an accelerator
_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.25  # of white, by which resampling may ring at an edge


class ImagePipeline(Pipeline):
    """The base class of the tasks that read images."""

    _input_names = ("images",)
    _classifier_tasks = ("image-classification",)
    _progress_unit = ("images", 50)

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        import_extra("PIL", "pipelines")
        assets.load_processor("AutoImageProcessor", "image processor", backend="pil")

    def _preprocess(self, images: Sequence[object], indices: Iterable[int]) -> list[np.ndarray]:
        pictures = [_as_rgb(images[index], f"Image {index}") for index in indices]
        if self._assets.config.get("num_channels") == 1:
            pictures = [picture.convert("L") for picture in pictures]
        arrays = [self._assets.processor(picture)["pixel_values"][0] for picture in pictures]
        arrays = [np.moveaxis(array, 0, -1).astype(np.float32) for array in arrays]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise BadValueError(
                f"The image processor leaves these images in several shapes, {sorted(shapes)}. "
                "Resize them to one, or pass them one by one."
            )
        return arrays

    def encode(self, images: Any, /) -> ModelInputs:
        """The model's input for `fit` or `predict`: resized, normalized, and channels last."""
        items = as_list(images, "an image", _is_one_image)[0]
        if not items:
            return {"images": self.encode(np.zeros((8, 8, 3), np.uint8))["images"][:0]}
        return {"images": np.stack(self._preprocess(items, range(len(items))))}

    def _compile(self) -> None:
        wide, tall = (
            self.encode(np.zeros(shape, np.uint8))["images"] for shape in [(8, 16), (16, 8)]
        )
        if wide.shape != tall.shape:
            raise BadValueError(
                f"The image processor of {self._assets.name} gives an image a shape that depends on "
                "its own, and each shape compiles. In place of warm_up, call the pipeline on an "
                "image of each size that it will read."
            )
        doublings = self._batch_size(None, *_BATCH_SIZES).bit_length()
        self._runner.compile({"images": wide.repeat(1 << n, 0)} for n in range(doublings))

    def _predict(
        self,
        images: object,
        postprocess: Callable[[int, ModelOutputs], T],
        batch_size: int | None,
        progress: bool,
    ) -> T | list[T]:
        """Run the model, and give `postprocess(index, output)` for one image or for each of a list."""
        items, single = as_list(images, "an image", _is_one_image)
        size = self._batch_size(batch_size, *_BATCH_SIZES)
        rows = min(next_power_of_two(len(items)), size)
        batches = chunks(range(len(items)), size)
        arrays = (pad_batch(self._preprocess(items, indices), rows) for indices in batches)
        inputs = ({"images": np.stack(batch)} for batch in arrays)
        results = self._run_batches(batches, inputs, postprocess, progress)
        return results[0] if single else results


def _is_one_image(value: Any) -> bool:
    is_array = getattr(value, "ndim", None) in (2, 3) and not hasattr(value, "columns")
    return is_array or isinstance(value, str | bytes | os.PathLike) or hasattr(value, "getbands")


def _as_uint8(pixels: np.ndarray, label: str) -> np.ndarray:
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


def _as_pixels(value: object, label: str) -> np.ndarray:
    """An array as PIL takes it: uint8, and gray or with its channels last."""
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
    return _as_uint8(pixels[..., 0] if pixels.shape[2] == 1 else pixels, label)


def _as_rgb(value: Any, label: str) -> PilImage:
    """An upright RGB image of PIL's, with what is transparent laid over white."""
    pil = import_extra("PIL.Image", "pipelines")
    if isinstance(value, str | os.PathLike):
        value, label = read_file(value, label)
    if isinstance(value, bytes):
        try:
            value = pil.open(io.BytesIO(value))
            value.load()
        except (OSError, ValueError, pil.DecompressionBombError) as error:
            raise BadFileError(f"{label} is damaged, or is no image: {error}") from None
    if isinstance(value, pil.Image):
        picture = import_extra("PIL.ImageOps", "pipelines").exif_transpose(value)
        if picture.mode.startswith(("I", "F")):  # gray of over 8 bits, which PIL would clip
            gray = np.asarray(picture)
            if value.format in ("PNG", "PPM") and picture.mode == "I":  # PIL has widened 16 bits
                gray = gray.astype(np.uint16)
            is_clear = gray == picture.info.get("transparency", np.nan)
            picture = pil.fromarray(np.where(is_clear, np.uint8(255), _as_pixels(gray, label)))
    elif hasattr(value, "shape"):
        picture = pil.fromarray(_as_pixels(value, label))
    else:
        raise BadTypeError(f"{label} must be an array, a PIL image or a path, got {shown(value)}.")
    if picture.has_transparency_data:
        white = pil.new("RGBA", picture.size, "white")
        picture = pil.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
