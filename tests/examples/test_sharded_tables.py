import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import sharded_tables

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")

STEPS, SAVE_EVERY = 24, 2


@contextlib.contextmanager
def running(folder, *options):
    """The example, with all of its processes in one group, which is killed at the end."""
    command = [sys.executable, sharded_tables.__file__, f"--checkpoints={folder}", "--rows=1200"]
    command += [f"--steps={STEPS}", f"--save-every={SAVE_EVERY}", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def run_to_the_end(folder, *options):
    with running(folder, *options) as run:
        output = run.communicate(timeout=300)[0]
    assert run.returncode == 0
    return output


def whole_steps(folder):
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit())


def freeze_during_a_save(run, folder):
    """Stops every process at a moment when one checkpoint is whole and the next half written."""
    while run.poll() is None:
        os.killpg(run.pid, signal.SIGSTOP)
        time.sleep(0.002)
        if whole_steps(folder) and any(folder.glob("*tmp*/*/ocdbt.process_*")):
            return
        os.killpg(run.pid, signal.SIGCONT)
        time.sleep(0.02)
    pytest.fail("The run ended before it was seen saving.")


def final_arrays(folder):
    with ocp.CheckpointManager(folder) as manager, ocp.PyTreeCheckpointer() as reader:
        path = manager.directory / str(STEPS) / "default"
        tree = reader.metadata(path).item_metadata.tree
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return reader.restore(path, restore_args=on_host)


@pytest.mark.slow
def test_killed_during_a_save_it_resumes_to_the_same_weights(tmp_path):
    straight, broken = tmp_path / "straight", tmp_path / "broken"
    two_processes = ("--devices=1", "--processes=2")
    losses = re.findall(r"loss ([\d.]+)", run_to_the_end(straight, *two_processes))
    assert float(losses[-1]) < float(losses[0]) / 2

    broken.mkdir()
    with running(broken, *two_processes) as run:
        freeze_during_a_save(run, broken)
    last = whole_steps(broken)[-1]
    assert last < STEPS and any(broken.glob("*tmp*"))
    assert f"starting at step {last}\n" in run_to_the_end(broken, *two_processes)
    jax.tree.map(np.testing.assert_array_equal, final_arrays(broken), final_arrays(straight))

    output = run_to_the_end(broken, "--devices=3", f"--steps={STEPS + 1}")
    assert f"3 devices hold (400, 32) each; starting at step {STEPS}\n" in output
    assert float(re.findall(r"loss ([\d.]+)", output)[0]) < float(losses[0]) / 2
