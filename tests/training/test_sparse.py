"""`sparse=True` is the dense update on the rows that a step reads, and none on the others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from optax import contrib
from safetensors import safe_open

import nnkit as nk
from nnkit import models
from nnkit.compiler import caching
from nnkit.compiler.jaxprs import equations
from nnkit.training import sparse
from tests.support import close, compilations, labels, normal, random_state, refused, same, swept

ROWS = 40
IDS = nk.input("x", (None, 2), "int32")
HEAD = nk.flatten() >> nk.tanh() >> nk.dense(1, name="head")
X, Y = labels(ROWS, 14, 2), normal(14, 1)
X[1], X[2, 1] = X[0], X[2, 0]  # repeats between rows, and within one
ADAM = optax.adam(0.1)


def table(name="table", **options):
    return nk.embedding(ROWS, 3, **{"sparse": True} | options, name=name)


MODEL = IDS >> table() >> HEAD
START = random_state(MODEL)


def batches(size, x=X):
    return [(x[at : at + size], Y[at : at + size]) for at in range(0, len(x), size)]


def fit(model=MODEL, data=(X, Y), **options):
    loss = {} if "objective" in options else {"loss": "mse"}
    defaults = {"optimizer": ADAM, "state": START, "batch_size": 4, "shuffle": False} | loss
    return nk.fit(model, data, progress=False, **defaults | options)


def expected(optimizer=ADAM, data=None, model=MODEL, start=START, lazy=True):
    """optax on the dense gradient, undone in the rows of the table that a batch does not read."""
    predict = nk.build(model)[1]

    @jax.jit
    def step(old, x, y):
        grads = jax.grad(lambda p: jnp.mean((predict(start.replace(params=p), x) - y) ** 2))(old[0])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, state = optimizer.update(grads, old[1], old[0])
        unread = lazy & ~jnp.isin(jnp.arange(ROWS), x)[:, None]
        new = optax.apply_updates(old[0], updates), state
        return jax.tree.map(
            lambda a, b: jnp.where(unread, a, b) if a.ndim == 2 and len(a) == ROWS else b, old, new
        )

    trained = start.params, optimizer.init(start.params)
    for x, y in data or batches(4):
        trained = step(trained, x, y)
    return trained


def check(run, wanted, tolerance=1e-5):
    state = getattr(run, "train_state", run)
    close((state.model_state.params, state.opt_state), wanted, tolerance)


def test_momentum_by_hand():
    model = nk.input("x", (None,), "int32") >> nk.embedding(3, 1, sparse=True, table_init="ones")
    init, step = nk.train_step(model, loss="mse", optimizer=optax.sgd(0.25, momentum=0.5))
    state = init(0)
    for ids in ([0, 0], [1, 1], [0, 1]):
        state, _ = step(state, np.array(ids), np.zeros((2, 1)))
    # A row gets the gradient 2, which leaves it at 0.5, and later 0.5. In between it rests.
    value = 0.5 - 0.25 * (0.5 * 2 + 0.5)
    close(state.model_state.params["embedding_0"]["table"], [[value], [value], [1]])


def test_with_plain_sgd_it_is_the_dense_update():
    check(fit(optimizer=optax.sgd(0.1)), expected(optax.sgd(0.1), lazy=False))


BY_LAYER = nk.by_path({"*/table": "table", "*": "rest"})
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
OPTIMIZERS = {
    "adam": ADAM,
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.1, 5), weight_decay=0.3),
    "partition": optax.partition({"table": optax.adagrad(0.1), "rest": CLIPPED}, BY_LAYER),
    "held still": optax.partition({"table": optax.set_to_zero(), "rest": ADAM}, BY_LAYER),
    "chain": optax.chain(optax.clip(0.1), optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)),
    "masked": optax.adamw(0.1, weight_decay=0.3, mask=nk.by_path({"*/bias": False, "*": True})),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 5)),
    **{
        name: getattr(optax, name)(0.1)
        for name in """
            adabelief adadelta adamax adan amsgrad lion nadam radam rmsprop rprop sign_sgd yogi
        """.split()
    },
}


@pytest.mark.parametrize("name", swept(OPTIMIZERS, ["adam", "adamw", "partition"]))
def test_elementwise_optimizers(name):
    """The last batch is short, and so padded."""
    check(fit(optimizer=OPTIMIZERS[name]), expected(OPTIMIZERS[name]))


REFUSED = {
    "clip_by_global_norm": (CLIPPED, "a norm or a mean"),
    "adafactor": (optax.adafactor(0.1, min_dim_size_to_factor=2), "a norm or a mean"),
    "MultiSteps": (optax.MultiSteps(ADAM, 2), "use accumulate="),
    "lamb": (optax.lamb(0.1), "a norm or a mean"),
    "lbfgs": (optax.lbfgs(), "a norm or a mean"),
    "flatten": (optax.flatten(ADAM), "a norm or a mean"),
    "noise": (optax.noisy_sgd(0.1, key=0), "a norm or a mean"),
    "muon": (contrib.muon(0.1), "a norm or a mean"),
    "apply_every": (optax.chain(ADAM, optax.apply_every(2)), "a later one"),
    "lookahead": (optax.lookahead(ADAM, 2, 0.5), "a later one"),
    "schedule-free": (contrib.schedule_free_adamw(0.1), "a later one"),
}


@pytest.mark.parametrize("name", swept(REFUSED, list(REFUSED)[:3]))
def test_other_optimizers_are_refused(name):
    optimizer, cause = REFUSED[name]
    with refused(f"'table/table' has sparse=True, which needs an elementwise optimizer.*{cause}"):
        fit(optimizer=optimizer)


@pytest.mark.parametrize("data", [(X, Y), batches(3)], ids=["arrays", "iterable"])
def test_accumulated_batches_are_one_batch(data):
    check(fit(data=data, batch_size=3, accumulate=3), expected(data=batches(9)))


@pytest.mark.sweep
def test_accumulated_batches_of_mixed_sizes_share_an_update():
    def compiled(sizes):
        before = compilations()
        fit(data=[(X[:size], Y[:size]) for size in sizes], accumulate=2)
        return compilations() - before

    compiled([3, 3, 4, 4])
    assert compiled([3, 4, 4, 3]) == 0


def test_microbatches_with_a_rest(monkeypatch):
    monkeypatch.setattr("nnkit.training.objective.supervised.rows_in_cache", lambda *_: 3)
    caching.clear()
    init, step = nk.train_step(MODEL, loss="mse", optimizer=ADAM, donate=True)
    state = init(0, start=START)
    for batch in batches(7):
        state, _ = step(state, *batch)
    caching.clear()
    check(state, expected(data=batches(7)))


@nk.layer
def calling(*, name: str | None = None) -> nk.Forward:
    return lambda ctx, ids: ctx.call(table(None), ids, name="inner")


def tied():
    both = nk.concatenate(IDS[:, 0] >> table(), IDS[:, 1] >> table("other"))
    return nk.tie(both >> HEAD, "other/table", "table/table")


def shared():
    one = nk.shared(table())
    return nk.concatenate(IDS[:, 0] >> one, IDS[:, 1] >> one) >> HEAD


USES = {
    "shared": shared,
    "remat": lambda: IDS >> nk.remat(table() >> nk.tanh()) >> HEAD,
    "ctx.call": lambda: IDS >> calling() >> HEAD,
    "tied": tied,
    "two tables": lambda: nk.add(IDS >> table(), IDS >> table("other")) >> HEAD,
    "small ids": lambda: nk.input("x", (None, 2), "uint8") >> table() >> HEAD,
    "padding_id": lambda: IDS >> table(padding_id=int(X[0, 0])) >> HEAD,
}


@pytest.mark.parametrize("name", swept(USES, list(USES)[:3]))
def test_ways_to_use_a_table(name):
    model = USES[name]()
    start = random_state(model)
    check(fit(model, state=start), expected(model=model, start=start))


def test_an_objective_that_calls_the_model_under_vmap_and_jit():
    def objective(net, batch, key):
        x, y = batch
        first = jax.vmap(lambda row: net(row[None])[0])(x[:1])
        jax.lax.stop_gradient(net((x + 1) % ROWS))  # a lookup without a gradient reads no row
        return (jnp.concatenate([first, jax.jit(lambda x: net(x))(x[1:])]) - y) ** 2

    check(fit(objective=objective), expected())


def test_a_table_that_a_step_does_not_read_rests():
    other = nk.input("other", (None, 2), "int32", optional=True) >> table("rare")
    model = nk.fallback(other, IDS >> table()) >> HEAD
    init, step = nk.train_step(model, loss="mse", optimizer=OPTIMIZERS["adamw"])
    start = init(0, start=START)
    first, _ = step(start, {"x": X, "other": X}, Y)
    second, _ = step(first, {"x": X}, Y)
    same(first.model_state.params["table"], START.params["table"])
    same(second.model_state.params["rare"], first.model_state.params["rare"])


def scanned():
    loop = nk.scan(lambda total, ids: nk.add(total, ids >> table()), state_size=3, name="loop")
    return IDS >> loop >> HEAD


def branched():
    flag = IDS >> nk.fn(lambda ids: ids[0, 0] > 0)
    return nk.cond(flag, table(), table("other"))(IDS) >> HEAD


def with_head():
    model = IDS >> table() >> nk.dense(ROWS, use_bias=False, name="out") >> HEAD
    return nk.tie(model, "out/kernel", "table/table", transpose=True)


def with_dense_table():
    both = nk.add(IDS >> table(), IDS >> table("other", sparse=False))
    return nk.tie(both >> HEAD, "other/table", "table/table")


@pytest.mark.parametrize("make", [with_head, with_dense_table, scanned, branched])
def test_a_gradient_that_is_more_than_rows_is_refused(make):
    with refused("that of .*table/table'.* is not.*tied.*nk.scan"):
        fit(make(), state=None)


def test_a_frozen_table_takes_any_optimizer_and_tie():
    start = random_state(with_head()).freeze("table/*")
    same(fit(with_head(), state=start, optimizer=CLIPPED).state.frozen, start.frozen)


@pytest.mark.sweep
def test_an_adapter_has_sparse_rows():
    model, start = models.lora(MODEL, START, "table/*", rank=2)
    check(fit(model, state=start), expected(model=model, start=start))


def test_an_id_out_of_range_changes_no_row():
    def objective(net, ids, key):
        return jnp.nan_to_num(net(ids)).sum()

    model = nk.input("x", (None,), "int32") >> nk.embedding(3, 1, sparse=True, table_init="ones")
    decayed = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.25))
    init, step = nk.train_step(model, objective=objective, optimizer=decayed)
    state, _ = step(init(0), jnp.array([-1, 3, 1, 100, -3]))
    same(state.model_state.params["embedding_0"]["table"], [[1], [0.5], [1]])


def test_the_average_and_the_gradient_norm_are_those_of_the_dense_run():
    options = {"optimizer": optax.sgd(0.1), "ema": 0.5, "metrics": ["gradient_norm"]}
    run, dense = (fit(IDS >> table(sparse=s) >> HEAD, **options) for s in (True, False))
    close((run.state, run.history), (dense.state, dense.history))


@pytest.mark.parametrize("precision", swept(["float16", "bfloat16"], ["float16"]))
def test_half_precision(precision):
    momentum, y = optax.sgd(0.1, 0.9), Y / 8
    start = jax.tree.map(lambda a: a / 4, START)
    run = fit(data=(X, y), optimizer=momentum, precision=precision, state=start)
    data = [(x, y / 8) for x, y in batches(4)]
    check(run, expected(momentum, data, start=start), 3e-3)


def test_a_step_that_overflows_changes_nothing():
    init, step = nk.train_step(MODEL, loss="mse", optimizer=ADAM, precision="float16")
    start = init(0, start=START)
    state, _ = step(start, X, Y * 1000)
    check(state, (START.params, start.opt_state), 0)
    assert state.loss_scale.factor < start.loss_scale.factor


def test_a_resume(tmp_path):
    fit(checkpoint_dir=tmp_path)
    check(fit(checkpoint_dir=tmp_path, resume=True, epochs=2), expected(data=batches(4) * 2))
    with refused("another model"):
        fit(IDS >> table(sparse=False) >> HEAD, checkpoint_dir=tmp_path, resume=True, epochs=3)


@pytest.mark.skipif(jax.device_count() != 8, reason="needs the eight CPU devices")
@pytest.mark.parametrize("sharding", swept(["fsdp", "data", "rules"], ["fsdp"]))
def test_sharding(sharding):
    if sharding == "rules":
        mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
        sharding = mesh, {"table/table": P("model")}
    run = fit(batch_size=8, sharding=sharding)
    check(run, expected(data=batches(8)))
    assert run.state.params["table"]["table"].is_fully_replicated == (sharding == "data")


def test_a_file_names_the_option_only_where_it_is_set(tmp_path):
    for is_sparse in (True, False):
        model, path = IDS >> table(sparse=is_sparse) >> HEAD, tmp_path / "model.safetensors"
        nk.save(path, model, START)
        assert nk.load(path)[0] == model
        with safe_open(path, "numpy") as file:
            assert ("sparse" in file.metadata()["nnkit.description"]) == is_sparse


def test_a_step_needs_no_memory_of_the_size_of_the_table():
    for is_sparse in (True, False):
        model = IDS >> nk.embedding(1 << 20, 4, sparse=is_sparse) >> HEAD
        init, step = nk.train_step(model, loss="mse", optimizer=ADAM)
        lowered = jax.jit(step, donate_argnums=0).lower(jax.eval_shape(lambda f=init: f(0)), X, Y)
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 1 << 20


LARGE = {
    "adamw": (OPTIMIZERS["adamw"], True),
    "clipped": (CLIPPED, False),
    "MultiSteps": (optax.MultiSteps(ADAM, 2), True),
    "chain": (OPTIMIZERS["chain"], True),
    "adafactor": (REFUSED["adafactor"][0], False),
}


@pytest.mark.parametrize("name", swept(LARGE, ["adamw", "clipped"]))
def test_a_large_table_without_the_option_gets_the_dense_update(name, monkeypatch):
    monkeypatch.setattr(sparse, "LARGE_BYTES", 0)
    caching.clear()
    optimizer, by_rows = LARGE[name]
    model = IDS >> table(sparse=False) >> HEAD
    init, step = nk.train_step(model, loss="mse", optimizer=optimizer)
    state = init(0, start=START)
    program = jax.make_jaxpr(step)(state, X[:2], Y[:2])
    assert any(a.primitive.name == "sort" for a in equations(program)) == by_rows
    for batch in batches(2):
        state, _ = step(state, *batch)
    caching.clear()
    check(state, expected(optimizer, batches(2), lazy=False))
