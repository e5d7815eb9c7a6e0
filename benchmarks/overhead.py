"""What nnkit adds to the arithmetic: in a small `fit`, a batch-1 call, and a long chain."""

import tracemalloc

import jax
import jax.numpy as jnp
import optax

import nnkit as nk
from benchmarks.timing import compare, in_turns, machine
from nnkit import demo


def small_fit():
    import keras

    x, _, y, _ = demo.digits()
    model, layers = demo.classifier(), keras.layers
    hidden = [layers.Dense(128, "relu"), layers.Dropout(0.2)]
    peers = {}
    for name, steps in (("Keras", 1), ("Keras, 45 steps a call", 45)):
        peer = keras.models.clone_model(
            keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")])
        )
        peer.compile(
            "adam",
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
            steps_per_execution=steps,
        )
        assert peer.count_params() == sum(a.size for a in jax.tree.leaves(nk.build(model)[0](0)))
        peers[name] = lambda peer=peer: peer.fit(x, y, batch_size=32, epochs=20, verbose=0)
    options = {"loss": "cross_entropy", "metrics": ["accuracy"], "epochs": 20, "progress": False}
    ours = {"nnkit": lambda: nk.fit(model, (x, y), optimizer=optax.adam(1e-3), **options)}
    compare("fit of the demo's model, 20 epochs at batch 32", in_turns(ours | peers, rounds=5))


def one_example():
    model = nk.input("x", (None, 64)) >> nk.repeat(8, nk.dense(64) >> nk.relu())
    init, predict = nk.build(model)
    state, x = init(0), jnp.ones((1, 64))
    serve = nk.compile(model, state)
    weights = [(layer["kernel"], layer["bias"]) for layer in state.params.values()]

    @jax.jit
    def bare(weights, x):
        for kernel, bias in weights:
            x = jax.nn.relu(x @ kernel + bias)
        return x

    contestants = {
        "bare jax.jit": lambda: bare(weights, x).block_until_ready(),
        "serve": lambda: serve(x).block_until_ready(),
        "predict": lambda: predict(state, x).block_until_ready(),
    }
    compare("batch-1 call of an 8-layer MLP", in_turns(contestants, rounds=11, calls=5000))


def trace_chain(layers):
    model = nk.input("x", (None, 8))
    for _ in range(layers // 2):
        model = model >> nk.dense(8) >> nk.relu()
    init, predict = nk.build(model)
    jax.eval_shape(predict, jax.eval_shape(lambda: init(0)), jnp.ones((1, 8)))


def long_chain():
    contestants = {f"{count} layers": lambda n=count: trace_chain(n) for count in (200, 2000)}
    compare("making and tracing a chain", in_turns(contestants, rounds=5))
    for name, function in contestants.items():
        tracemalloc.start()
        function()
        print(
            f"  {name}: Python's memory peaks at {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        )
        tracemalloc.stop()


if __name__ == "__main__":
    print(machine())
    small_fit()
    one_example()
    long_chain()
