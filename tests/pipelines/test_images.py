"""Images in the forms that users hold them in."""

import io

import jax
import numpy as np
from PIL import Image

from tests.support import (
    close,
    labels,
    refused,
)


def test_images_as_users_hold_them(pipes, tmp_path):
    see = pipes["image-classification"]
    pixels = labels(256, 8, 8, 3).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    opaque = np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=255)
    forms = [
        pixels,
        pixels / 255,
        pixels.astype(np.int64),
        pixels.astype(np.uint16) * 257,
        opaque,
    ]
    forms += [np.moveaxis(pixels, -1, 0), jax.numpy.asarray(pixels), Image.fromarray(pixels)]
    forms += [tmp_path / "a.png", str(tmp_path / "a.png"), (tmp_path / "a.png").read_bytes()]
    for form in forms:
        close(see.encode(form)["images"], pixels[None] / 127.5 - 1)
    assert see(np.stack([pixels] * 2)) == see([pixels] * 2)
    assert see(pixels)[0]["label"] == see([pixels])[0][0]["label"]
    (tmp_path / "b.png").write_text("no")
    with refused("Image 1 .*b.png.* is damaged"):
        see([pixels, tmp_path / "b.png"])
    with refused("normalizes them itself"):
        see(pixels / 127.5 - 1)
    with refused("Cannot read", FileNotFoundError):
        see(tmp_path / "c.png")


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_the_dtype_of_an_image_says_what_is_white(pipes):
    see = pipes["image-classification"]
    dark = np.full((8, 8), 200, np.uint16)
    files = [as_file(Image.fromarray(dark), kind) for kind in ("PNG", "TIFF", "PPM")]
    for form in [dark, dark.astype(">u2"), *files, np.ones((8, 8), int), np.full((8, 8), 1 / 255)]:
        close(see.encode(form)["images"], np.full((1, 8, 8, 3), 1 / 127.5 - 1))
    ringing = np.linspace(-0.1, 1.1, 64).reshape(8, 8)
    close(see.encode(ringing)["images"][0, ..., 0], 2 * ringing.clip(0, 1) - 1, 0.005)
    close(see.encode(ringing > 0.5)["images"][0, ..., 0], 2.0 * (ringing > 0.5) - 1)
    floats = np.float32(255 * ringing.clip(0, 1))
    for form in (floats, Image.fromarray(floats), ringing * np.nan, np.full((8, 8), 256)):
        with refused("where black is 0 and white is"):
            see(form)


def test_what_is_transparent_is_laid_over_white(pipes):
    see = pipes["image-classification"]
    pixels = labels(256, 8, 8, 4).astype(np.uint8)
    alpha = pixels[..., 3:] / 255
    laid = pixels[..., :3] * alpha + 255 * (1 - alpha)
    for form in (
        pixels,
        pixels / 255,
        np.moveaxis(pixels, -1, 0),
        as_file(Image.fromarray(pixels)),
    ):
        close(see.encode(form)["images"][0], laid / 127.5 - 1, 0.005)
    ink = np.eye(8, dtype=np.uint8)
    palette = Image.fromarray(ink)
    palette.putpalette([0] * 6)
    forms = [
        Image.fromarray(np.stack([0 * ink, 255 * ink], -1)),
        as_file(palette, transparency=0),
        as_file(Image.fromarray(1 - ink), transparency=1),
        as_file(Image.fromarray(1 - ink.astype(np.uint16)), transparency=1),
    ]
    for form in forms:
        close(see.encode(form)["images"][0, ..., 0], 1 - 2.0 * ink)
