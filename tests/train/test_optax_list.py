"""The manual's list of optax's transformations, held against dense optax."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

from jsparse import train
from jsparse.kernels.row_update import native

from helpers import assert_close, random_values
from train.optax_list import make, public_names
from train.optimizers import dense_step, messy_slices, only_rows, touched

pytestmark = [pytest.mark.promotes, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

PAGE = (Path(__file__).parents[2] / "docs" / "optimisers.md").read_text("utf-8")
LISTED = {
    name: way
    for way, names in re.findall(r"^\| (in the kernel|in XLA|refused) \|(.*)", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}
SHAPE = (7, 3)


def params_of(rng):
    return {"table": jnp.array(random_values(rng, SHAPE)), "w": jnp.array(random_values(rng, 3))}


def grads_of(rng):
    return {"table": messy_slices(rng, SHAPE), "w": random_values(rng, 3)}


def test_the_list_is_complete():
    assert set(LISTED) == public_names()


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None], indirect=True)
@pytest.mark.parametrize("name", [x for x, way in LISTED.items() if way != "refused"])
def test_touched_rows_get_what_dense_optax_gives(name, implementation, rng, monkeypatch):
    programs, translate = [], native.translate

    def recorded(*arguments):
        programs.append(translate(*arguments))
        return programs[-1]

    monkeypatch.setattr(native, "translate", recorded)
    tx = optax.with_extra_args_support(make(name))
    lazy, params = train.lazy(tx), params_of(rng)
    state = lazy.init(params)

    @jax.jit
    def both(*arguments):
        return lazy.apply(*arguments, value=1.0), dense_step(tx, *arguments, value=1.0)

    for _ in range(3):
        grads = grads_of(rng)
        ours, theirs = both(grads, state, params)
        assert_close(ours, only_rows(touched(grads["table"]), theirs, (params, state)))
        params, state = ours
    assert (None in programs) == (LISTED[name] == "in XLA")
    assert programs or name in ("freeze", "set_to_zero")


@pytest.mark.parametrize("name", [x for x, way in LISTED.items() if way == "refused"])
def test_the_rest_is_refused_by_name(name, rng):
    lazy, params = train.lazy(make(name)), params_of(rng)
    params = {"table": params["table"]} if name == "scale_by_muon" else params
    grads = {key: grads_of(rng)[key] for key in params}
    extra = {"value": 1.0} if name.startswith("momo") else {}
    with pytest.raises(ValueError, match=r"^`\w+` cannot run on .*`params\['table'\]`") as refusal:
        jax.eval_shape(lambda: lazy.update(grads, lazy.init(params), params, **extra))
    assert name in str(refusal.value)
