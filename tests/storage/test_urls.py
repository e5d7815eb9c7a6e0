"""Files and checkpoints on a real S3 server."""

import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
import s3fs

import nnkit as nk
from nnkit import models
from nnkit.storage import locks
from tests.models.hub.checkpoints import checkpoint
from tests.support import close, refused, same
from tests.training.runs import MODEL, assert_same_run, at_step, broken, fit, line, unbroken


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def stored(bucket):
    system = s3fs.S3FileSystem()
    system.invalidate_cache()
    return {path.partition("/")[2]: system.cat_file(path) for path in system.find(bucket)}


def test_models_weights_adapters_and_exports(bucket):
    state = nk.build(MODEL)[0](0)
    nk.save(f"{bucket}/a/model", MODEL, state)
    nk.save_weights(f"{bucket}/weights", state)
    assert nk.load(f"{bucket}/a/model")[0] == MODEL
    same(nk.load_weights(f"{bucket}/weights", MODEL), state)
    _, adapted = models.lora(MODEL, state, "dense_1")
    trained = adapted.replace(params=jax.tree.map(lambda a: a + 1, adapted.params))
    models.save_adapters(f"{bucket}/adapters", trained)
    same(models.load_adapters(f"{bucket}/adapters", adapted), trained)
    nk.export(f"{bucket}/model.jax", MODEL, state)
    x, files = np.ones((2, 8), np.float32), stored(bucket)
    close(
        jax.export.deserialize(bytearray(files["model.jax"])).call(x), nk.build(MODEL)[1](state, x)
    )
    assert sorted(files) == ["a/model", "adapters", "model.jax", "weights"]
    with refused(f"Cannot read {bucket}/absent", FileNotFoundError):
        nk.load(f"{bucket}/absent")


def test_pretrained_folders(bucket, tmp_path):
    like = checkpoint(tmp_path)
    model, state = models.from_pretrained(like)
    models.save_pretrained(f"{bucket}/bert", model, state, like=like)
    same(models.from_pretrained(f"{bucket}/bert")[1], state)
    close(models.pipeline(f"{bucket}/bert")("a b"), models.pipeline(like)("a b"))
    with refused("Save to a new URL", OSError):
        models.save_pretrained(f"{bucket}/bert", model, state, like=f"{bucket}/bert")


def test_a_run_resumes_and_its_callbacks_write(bucket):
    broken(f"{bucket}/run", 8)
    hooks = [
        nk.callbacks.keep_best(f"{bucket}/best"),
        nk.callbacks.csv_logger(f"{bucket}/log.csv"),
        nk.callbacks.tensorboard(f"{bucket}/board"),
        nk.callbacks.live_plot(path=f"{bucket}/curves.png"),
    ]
    assert_same_run(fit(f"{bucket}/run", *hooks), unbroken())
    files = stored(bucket)
    assert [name[:9] for name in sorted(files)] == [
        *("best", "board/eve", "curves.pn", "log.csv", "run/step-", "run/step-")
    ]
    assert len(files["log.csv"].splitlines()) == 5
    nk.load_weights(f"{bucket}/run/step-0000000020.safetensors", MODEL)
    with refused("holds a run"):
        fit(f"{bucket}/run", resume=False)


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(bucket):
    with refused("Another run is using", OSError):
        line(bucket, callbacks=[at_step(1, lambda: line(bucket))])
    s3fs.S3FileSystem().pipe_file(f"{bucket}/.lease", b"of a run that was killed")
    assert len(line(bucket, epochs=2).history["loss"]) == 2

    def usurp():
        s3fs.S3FileSystem().pipe_file(f"{bucket}/.lease", b"another")

    with refused("taken over", OSError):
        line(bucket, epochs=3, callbacks=[at_step(3, usurp)])


def test_a_bucket_that_is_missing_or_goes_away(bucket):
    with refused("absent/run.*bucket does not exist", FileNotFoundError):
        fit("s3://absent/run", at_step(1, pytest.fail))
    assert not s3fs.S3FileSystem().exists("absent")
    with refused(bucket, OSError) as caught:
        fit(bucket, at_step(2, lambda: s3fs.S3FileSystem().rm(bucket, recursive=True)))
    assert caught.value.run.train_state.step >= 3


def test_credentials_are_used_and_never_shown(bucket):
    login = "s3://someone:top%2Fsecret@"
    url = bucket.replace("s3://", login)
    line(f"{url}/run", callbacks=[nk.callbacks.keep_best(f"{url}/best", "loss")])
    assert not any(b"secret" in content for content in stored(bucket).values())
    for failing in (
        lambda: line(f"{url}/run", resume=False),
        lambda: line(f"{url}/run", loss="mae"),
        lambda: line(f"{login}absent"),
        lambda: nk.load(f"{url}/absent"),
        lambda: nk.load_weights(f"{url}/best", MODEL),
        lambda: nk.load(Path(url)),
        lambda: nk.load(url.replace("s3", "unheard")),
        lambda: models.from_pretrained(url),
    ):
        with pytest.raises(nk.NNKitError) as caught:
            failing()
        text = "".join(traceback.format_exception(caught.value))
        assert "someone" not in text and "secret@" not in text and "top%2F" not in text
