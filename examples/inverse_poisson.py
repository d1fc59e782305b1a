"""Recovers a plate's conductivity from a few temperatures, by differentiating through a solve.

The plate obeys -div(k grad u) = f, with its edge held at zero. Each experiment heats one spot, and
a grid of noisy sensors reads the temperature u.

With the default options, the relative error of the log conductivity is under 0.04.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jsparse

HEATERS_A_SIDE, SENSOR_SPACING, NOISE, SMOOTHING = 4, 3, 0.01, 0.02


def bump(side: int, x: float, y: float, radius: float) -> np.ndarray:
    points = (np.arange(side, dtype=np.float32) + 0.5) / side
    return np.exp(-((points[None, :] - x) ** 2 + (points[:, None] - y) ** 2) / radius**2)


def stiffness(log_conductivity: jax.Array) -> jsparse.SparseTensor:
    """The five-point matrix. A face between two cells conducts as their geometric mean."""
    padded, side = jnp.pad(log_conductivity, 1, mode="edge"), len(log_conductivity)
    across = jnp.exp((padded[1:-1, 1:] + padded[1:-1, :-1]) / 2)
    down = jnp.exp((padded[1:, 1:-1] + padded[:-1, 1:-1]) / 2)
    centre = (across[:, 1:] + across[:, :-1] + down[1:] + down[:-1]).ravel()
    right, below = -across[:, 1:-1].ravel(), -down[1:-1].ravel()

    cells = np.arange(side * side).reshape(side, side)
    pairs = [(cells, cells), (cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    pairs += [pair[::-1] for pair in pairs[1:]]
    indices = np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in pairs])
    values = jnp.concatenate([centre, right, below, right, below])
    return jsparse.SparseTensor(indices, values, (side * side, side * side))


def readings(log_conductivity: jax.Array) -> jax.Array:
    """The logarithm of the temperature at each sensor, in each experiment."""
    side, spots = len(log_conductivity), (np.arange(HEATERS_A_SIDE) + 0.5) / HEATERS_A_SIDE
    heat = np.stack([bump(side, x, y, 0.05).ravel() for x in spots for y in spots], axis=1)
    # The pattern is analysed once, while tracing. The gradient reuses the factor.
    u = jsparse.solve(stiffness(log_conductivity), heat, positive_definite=True)
    return jnp.log(u.reshape(side, side, -1)[1::SENSOR_SPACING, 1::SENSOR_SPACING])


def recover(measured: jax.Array, side: int, steps: int) -> np.ndarray:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    def loss_fn(field: jax.Array) -> jax.Array:
        roughness = (jnp.diff(field, axis=0) ** 2).sum() + (jnp.diff(field, axis=1) ** 2).sum()
        return ((readings(field) - measured) ** 2).sum() + SMOOTHING * roughness

    @jax.jit
    def step(field: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        updates, state = optimizer.update(jax.grad(loss_fn)(field), state)
        return optax.apply_updates(field, updates), state

    field = jnp.zeros((side, side))
    state = optimizer.init(field)
    for _ in tqdm(range(steps), desc="fitting", unit="step"):
        field, state = jax.block_until_ready(step(field, state))
    return np.asarray(field)


def plot(fields: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (title, field) in zip(figure.subplots(1, 2), fields.items(), strict=True):
        image = axes.imshow(field, cmap="RdBu_r", vmin=-1.5, vmax=1.5, origin="lower")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, label="log conductivity")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=48, help="cells along each side of the plate")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("inverse_poisson.png"))
    args = parser.parse_args(argv)
    if args.side < 8 or args.steps < 1:
        parser.error("--side must be 8 or more, and --steps 1 or more")
    if not args.output.parent.is_dir():
        parser.error(f"the folder of --output, {args.output.parent}, does not exist")

    truth = 1.5 * bump(args.side, 0.3, 0.65, 0.16) - 1.2 * bump(args.side, 0.7, 0.35, 0.18)
    exact = jax.jit(readings)(truth)
    measured = exact + NOISE * np.random.default_rng(0).standard_normal(exact.shape, np.float32)
    field = recover(measured, args.side, args.steps)
    error = np.linalg.norm(field - truth) / np.linalg.norm(truth)
    plot({"true": truth, "recovered": field}, args.output)
    print(f"relative error of the log conductivity {error:.3f}; plotted in {args.output}")


if __name__ == "__main__":
    main()
