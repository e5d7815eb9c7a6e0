"""What the augmentation layers do to each example, and that no cut of a batch changes it."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import nnkit as nk
from nnkit import functional as F
from nnkit.functional.random import uniform as random_uniform
from tests.support import KEY, close, labels, normal, refused, run, same

ROWS = 2000
PIXELS = np.arange(1, 31, dtype=np.uint8).reshape(1, 6, 5, 1)
ALL = (
    nk.random_crop(5, padding=1)
    >> nk.random_flip()
    >> nk.random_affine(degrees=20, shift=0.1, zoom=0.1)
    >> nk.random_erase(0.5)
    >> nk.gaussian_noise(0.1)
)


def augmented(function, example, *args, **options):
    """The results for many copies of one example."""
    change = jax.jit(lambda x: function(KEY, x, *args, **options))
    return np.asarray(change(np.repeat(example, ROWS, 0)))


def is_uniform(values, low, high):
    return stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-4


def check_equal_chances(results, outcomes):
    hits = np.array([(results == outcome).reshape(ROWS, -1).all(1) for outcome in outcomes])
    assert (hits.sum(0) == 1).all()
    assert stats.chisquare(hits.sum(1)).pvalue > 1e-4


def test_noise_is_normal_and_unrelated():
    noise = (augmented(F.gaussian_noise, np.full((1, 8), 3.0), 0.5) - 3) / 0.5
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4
    with_next_row = np.hstack([noise[1:], noise[:-1]])
    close(np.corrcoef(with_next_row.T), np.eye(16), 0.1)


def test_each_flip_is_as_likely():
    results = augmented(F.random_flip, PIXELS, (1, 2))
    assert results.dtype == np.uint8
    check_equal_chances(results, [np.flip(PIXELS, axes) for axes in [(), 1, 2, (1, 2)]])
    check_equal_chances(augmented(F.random_flip, PIXELS), [PIXELS, PIXELS[:, :, ::-1]])


def test_each_crop_is_as_likely():
    padded = np.pad(PIXELS, [(0, 0), (1, 1), (0, 2), (0, 0)])
    crops = [padded[:, top : top + 6, left : left + 4] for top in range(3) for left in range(4)]
    check_equal_chances(augmented(F.random_crop, PIXELS, (6, 4), padding=[1, (0, 2)]), crops)


@pytest.mark.parametrize("space", [(200,), (48, 64)])
def test_an_erased_part_is_a_box_of_the_area_asked_for(space):
    erased = augmented(F.random_erase, np.ones((1, *space, 2), bool), 0.4, area=(0.2, 0.9)) == 0
    same(erased[..., 0], erased[..., 1])
    erased = erased[erased.reshape(ROWS, -1).any(1), ..., 0]
    assert stats.binomtest(len(erased), ROWS, 0.4).pvalue > 1e-4
    axes = set(range(1, erased.ndim))
    shadows = [erased.any(tuple(axes - {axis})) for axis in axes]
    areas = erased.mean(tuple(axes))
    close(np.prod([shadow.mean(1) for shadow in shadows], 0), areas)
    assert is_uniform(areas, 0.2, 0.9)
    for shadow in shadows:
        assert (np.abs(np.diff(shadow.astype(int))).sum(1) <= 2).all()
        close(shadow.mean(0), shadow.mean(0)[::-1], 0.06)


def test_a_warp_is_a_turn_a_zoom_and_a_shift_in_their_ranges():
    """Bilinear values of an image of coordinates are the coordinates that were read."""
    coordinates = np.moveaxis(np.mgrid[-5:6, -10:11], 0, -1)[None]
    read = augmented(F.random_affine, coordinates, degrees=40, shift=0.1, zoom=0.3)
    read = read[..., 0] + 1j * read[..., 1]
    centre = read[:, 5, 10]
    step = read[:, 6, 10] - centre
    close(np.abs(read[:, 5, 11] - centre - 1j * step), np.zeros(ROWS), 1e-4)
    assert is_uniform(np.angle(step, deg=True), -40, 40)
    assert is_uniform(1 / np.abs(step), 0.7, 1.3)
    assert is_uniform((centre / step).real, -1.1, 1.1)
    assert is_uniform((centre / step).imag, -2.1, 2.1)


def test_what_a_shift_uncovers_is_zero():
    results = augmented(F.random_affine, np.ones((1, 4, 6, 1)), shift=1)
    shifts = 2 * np.asarray(jax.jit(random_uniform, static_argnums=1)(KEY, (ROWS, 4)))[:, 1:3] - 1
    close(results.mean((1, 2, 3)), (1 - np.abs(shifts)).prod(1))


def test_inference_takes_the_centre_and_no_key():
    x = normal(2, 8, 3, 2)
    same(run(nk.input("x") >> ALL, x), np.pad(x[:, 1:6], [(0, 0), (0, 0), (1, 1), (0, 0)]))


@pytest.mark.slow
def test_slices_shards_and_padding_draw_what_the_plain_batch_does():
    model = nk.input("x", (None, 6, 6, 2)) >> ALL >> nk.flatten() >> nk.dense(3)
    data = normal(22, 6, 6, 2), labels(3, 22)
    fit = partial(nk.fit, model, data, optimizer=optax.sgd(0.1), epochs=2, progress=False)
    # A loss of the user's gets the short last batch as it is.
    plain = fit(loss=optax.softmax_cross_entropy_with_integer_labels, batch_size=16).state
    close(fit(loss="cross_entropy", batch_size=4, accumulate=4).state, plain)
    close(fit(loss="cross_entropy", batch_size=16, sharding="data").state, plain)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: nk.gaussian_noise(-1), (), "std must be a number"),
        (lambda: nk.random_affine(shift=4), (), "a share of the image's size"),
        (lambda: nk.random_affine(zoom=(0.9, 1.1)), (), "zoom must be a number"),
        (lambda: nk.random_erase(1.5), (), "rate must be a number"),
        (lambda: nk.random_erase(area=0.2), (), "a pair"),
        (lambda: nk.random_erase(area=(0.3, 0.2)), (), "largest area"),
        (lambda: nk.random_crop(4, padding=-1), (), "padding must be"),
        (lambda: nk.random_crop(6), (1, 3, 8, 8), "does not fit the spatial shape"),
        (lambda: nk.random_flip(), (2, 8), "is the batch axis"),
        (lambda: nk.random_affine(degrees=5), (2, 8, 8), "channel axis may be missing"),
    ],
)
def test_bad_options_and_inputs_are_refused_before_training(make, shape, message):
    with refused(message):
        nk.build(nk.input("x", shape) >> make())[0](0)
