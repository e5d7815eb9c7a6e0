"""A network solves the heat equation from the equation itself: first by Adam, then by L-BFGS.

The problem is u_t = 0.2 u_xx on the unit square, with u = 0 at both ends and u = sin(pi x) at t = 0.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=1500, help="of each optimizer")
args = parser.parse_args()

DIFFUSIVITY = 0.2
points = np.random.default_rng(0).random((512, 2))  # each is (x, t)
hidden = nk.repeat(3, nk.dense(24, activation="tanh"))
model = nk.input("point", (None, 2)) >> nk.standardize(0.5, 0.5) >> hidden >> nk.dense(1)


def physics(net, points, key):
    def u(x, t):
        return net(jnp.array([[x, t]]))[0, 0]

    def errors(x, t):
        u_t = jax.grad(u, argnums=1)(x, t)
        u_xx = jax.grad(jax.grad(u))(x, t)
        conditions = jnp.array([u(x, 0.0) - jnp.sin(jnp.pi * x), u(0.0, t), u(1.0, t)])
        return (u_t - DIFFUSIVITY * u_xx) ** 2, jnp.sum(conditions**2)

    equation, conditions = jax.vmap(errors)(points[:, 0], points[:, 1])
    return equation + conditions, {"equation": equation.mean()}


def error(state):
    grid = np.mgrid[0:1:101j, 0:1:101j].reshape(2, -1).T
    exact = np.sin(np.pi * grid[:, 0]) * np.exp(-DIFFUSIVITY * np.pi**2 * grid[:, 1])
    solution = nk.build(model)[1](state, grid)[:, 0]
    return np.linalg.norm(solution - exact) / np.linalg.norm(exact)


# L-BFGS needs the same loss at every step, so each step takes all the points.
common = {"objective": physics, "epochs": args.epochs, "batch_size": len(points), "progress": False}
rough = nk.fit(model, points, optimizer=optax.adam(3e-3), **common).state
fine = nk.fit(model, points, optimizer=optax.lbfgs(), state=rough, **common).state
print(f"relative error: {error(rough):.1e} after Adam, {error(fine):.1e} after L-BFGS")
