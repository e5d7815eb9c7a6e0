"""All tests run with strict dtype and rank promotion, and with eight CPU devices."""

import gc
import importlib.util
import os
import random
import signal
import uuid

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

# Neither changes a program: they spare each trace full collections and pytest's long tracebacks.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption(
        "--everything",
        action="store_true",
        help="also run the sweeps and the tests that download or are slow; needs the peers extra",
    )
    parser.addoption(
        "--sweep-share",
        type=float,
        default=1.0,
        help="run only this share of the sweeps, and none that downloads; --sweep-seed picks them",
    )
    parser.addoption("--sweep-seed", default="", help="any text, such as a commit's hash")
    parser.addoption(
        "--optimized",
        action="store_true",
        help="generate machine code as users have it, which takes about twice as long",
    )


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out deaf
    if not config.getoption("--optimized"):
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        flags.append("--xla_cpu_parallel_codegen_split_count=1")
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "peers" and not config.getoption("--everything"):
        return importlib.util.find_spec("torch") is None or None
    return None


def _is_in_share(item, config):
    share = config.getoption("--sweep-share")
    if share >= 1 or not item.get_closest_marker("sweep"):
        return True
    draw = random.Random(config.getoption("--sweep-seed") + item.nodeid).random()
    return draw < share and not item.get_closest_marker("download")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _is_in_share(item, config)]
    for item in items:
        if item.path.parent.name == "peers":
            item.add_marker(pytest.mark.extras)
        marked = any(map(item.get_closest_marker, ("download", "slow", "sweep")))
        if marked and not config.getoption("--everything"):
            item.add_marker(pytest.mark.skip(reason="takes long or downloads; pass --everything"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["eager", "jit"])
def call(request):
    """Calls a function as it is, or under jit."""
    return lambda function, *args: (jax.jit(function) if request.param == "jit" else function)(
        *args
    )


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """The URL of a new bucket on an S3 server on loopback. Child processes reach it too."""
    import s3fs

    settings = {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "key", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ENDPOINT_URL": _s3_server}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    name = uuid.uuid4().hex
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def _releases():
    """How many programs had been compiled at each release."""
    return [0]


@pytest.fixture(autouse=True, scope="module")
def _release_programs(_releases):
    """Modules share what they compile, but too many programs would use up the memory maps."""
    from tests.support import compilations

    yield
    if compilations() > _releases[-1] + 1500:
        _releases.append(compilations())
        jax.clear_caches()
