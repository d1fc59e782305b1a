"""Trains a table whose rows are spread over all devices, with checkpoints to resume from.

    python examples/sharded_tables.py --devices 4
    python examples/sharded_tables.py --devices 2 --processes 2 --checkpoints tables

`--devices` makes virtual CPU devices; leave it out on accelerators. `--processes` starts several
processes on this machine. On a cluster, start each one with `--process-id` and `--coordinator`.
"""

import argparse
import contextlib
import functools
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

import jsparse

WIDTH, BATCH_SIZE, BAG_LENGTH = 32, 1536, 8
OPTIMIZER = jsparse.train.adagrad(0.5, initial_accumulator_value=1e-6)
Params = dict[str, jax.Array]


def make_batch(step_number: int, num_rows: int) -> list[jax.Array]:
    """Bags of ids, the small ones frequent, labelled by whether most are odd."""
    ids = np.random.default_rng(step_number).zipf(1.3, (BATCH_SIZE, BAG_LENGTH)) - 1
    ids = np.where(ids < num_rows, ids, -1).astype(np.int32)
    labels = (np.sign(ids % 2 - 0.5) * (ids >= 0)).sum(axis=1) > 0
    # Every process makes the whole batch here. A real one would read only its own share.
    return [
        jax.make_array_from_callback(x.shape, by_rows(), x.__getitem__)
        for x in (ids, labels.astype(np.float32))
    ]


def by_rows() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.get_mesh(), jax.P("x"))


def loss_fn(params: Params, ids: jax.Array, labels: jax.Array) -> jax.Array:
    rows = jsparse.tables.interleave(ids, len(params["table"]))  # Spreads the frequent ids.
    pooled = jsparse.embedding_lookup_sparse(params["table"], rows)
    return optax.sigmoid_binary_cross_entropy(pooled @ params["w"], labels).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(
    params: Params, state: Any, ids: jax.Array, labels: jax.Array
) -> tuple[Params, Any, jax.Array]:
    loss, grads = jsparse.value_and_grad(loss_fn)(params, ids, labels)
    params, state = OPTIMIZER.apply(grads, state, params)
    return params, state, loss


def train(args: argparse.Namespace, checkpoints: ocp.CheckpointManager | None) -> None:
    normal, key = jax.nn.initializers.normal(0.1), jax.random.key(0)
    params = {
        "table": jsparse.tables.init_table(normal, key, (args.rows, WIDTH), by_rows()),
        "w": jsparse.tables.init_table(normal, key, (WIDTH,), jax.P()),
    }
    state, is_chief = OPTIMIZER.init(params), jax.process_index() == 0
    first = (checkpoints and checkpoints.latest_step()) or 0
    if first:
        fresh = {"params": params, "state": state}
        restored = checkpoints.restore(first, args=ocp.args.StandardRestore(fresh))
        params, state = restored["params"], restored["state"]
    if is_chief:
        shard = params["table"].addressable_shards[0].data.shape
        print(f"{jax.device_count()} devices hold {shard} each; starting at step {first}")

    for number in tqdm(range(first + 1, args.steps + 1), disable=not is_chief, unit="step"):
        params, state, loss = step(params, state, *make_batch(number, args.rows))
        loss = float(loss)
        if number % args.save_every == 0 or number == args.steps:
            if is_chief:
                tqdm.write(f"step {number}: loss {loss:.4f}")
            if checkpoints:
                tree = {"params": params, "state": state}
                checkpoints.save(number, args=ocp.args.StandardSave(tree))


def launch(count: int, argv: list[str]) -> None:
    """Runs this program as `count` processes, which meet at a free port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *argv, "--coordinator", address, "--process-id"]
    processes = [subprocess.Popen([*command, str(number)]) for number in range(count)]
    if any([process.wait() for process in processes]):  # noqa: C419
        raise SystemExit("A process failed. Run the same command again to resume.")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", type=int, help="virtual CPU devices in each process")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--coordinator", help="the address of process 0, as HOST:PORT")
    parser.add_argument("--rows", type=int, default=1_200_000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoints", type=Path, help="a folder that all processes share")
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args(argv)
    if args.processes > 1 and args.process_id is None:
        return launch(args.processes, argv)

    if args.devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.processes > 1:
        address = args.coordinator
        jax.distributed.initialize(
            address, args.processes, args.process_id, coordinator_bind_address=address
        )
    if args.rows % jax.device_count() or BATCH_SIZE % jax.device_count():
        parser.error(f"{jax.device_count()} devices must divide both --rows and {BATCH_SIZE}")
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Explicit,))
    manager = contextlib.nullcontext()
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(args.checkpoints.resolve(), options=options)
    with jax.set_mesh(mesh), manager as checkpoints:
        train(args, checkpoints)


if __name__ == "__main__":
    main(sys.argv[1:])
