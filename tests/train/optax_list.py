"""Every public transformation of optax, with arguments for a model of a "table" and a "w"."""

import inspect

import jax
import jax.numpy as jnp
import optax
from optax import contrib

RATE = optax.linear_schedule(0.1, 0.01, 10)
ADAM, SGD = optax.adam(RATE), optax.sgd(0.1)
KEY = jax.random.key(0)


def is_matrix(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def is_vector(params):
    return jax.tree.map(lambda x: x.ndim == 1, params)


def on_even_steps(step):
    return step % 2 == 0


UNANNOTATED = {"MultiSteps", "dog", "dowg", "monitor", "scale_by_factored_rms"}
# The arguments of those that need some. The others are given a rate if they take one.
ARGUMENTS = {
    "adaptive_grad_clip": (0.1,),
    "add_decayed_weights": (RATE, is_matrix),
    "add_noise": (0.1, 0.5, KEY),
    "apply_if_finite": (ADAM, 3),
    "chain": (optax.clip_by_global_norm(1.0), optax.adamw(RATE, mask=is_matrix)),
    "clip": (0.5,),
    "clip_by_block_rms": (0.1,),
    "clip_by_global_norm": (1.0,),
    "conditionally_mask": (ADAM, on_even_steps),
    "conditionally_transform": (ADAM, on_even_steps),
    "differentially_private_aggregate": (1.0, 0.1, KEY),
    "dpsgd": (0.1, 1.0, 0.1, 0),
    "ema": (0.9,),
    "flatten": (ADAM,),
    "freeze": ({"table": True, "w": False},),
    "lookahead": (ADAM, 2, 0.5),
    "masked": (ADAM, is_matrix),
    "mechanize": (ADAM,),
    "monitor": ({"norm": optax.tree.norm},),
    "multi_transform": ({True: ADAM, False: SGD}, is_matrix),
    "MultiSteps": (ADAM, 2),
    "named_chain": (("clip", optax.clip(0.5)), ("adam", ADAM)),
    "noisy_sgd": (0.1, 0.01, 0.55, KEY),
    "partition": ({True: optax.lion(0.1), False: ADAM}, is_vector),
    "rprop": (0.1,),
    "sam": (SGD, SGD),
    "scale": (0.5,),
    "scale_by_backtracking_linesearch": (3,),
    "scale_by_rprop": (0.1,),
    "scale_by_schedule": (RATE,),
    "scale_by_zoom_linesearch": (3,),
    "schedule_free": (SGD, 0.1),
    "snapshot": ("norm", optax.tree.norm),
    "split_real_and_imaginary": (ADAM,),
    "stateless": (lambda g, w: jax.tree.map(jnp.multiply, g, w),),
    "stateless_with_tree_map": (jnp.subtract,),
    "trace": (0.9, True),
    "with_extra_args_support": (ADAM,),
}
MADE_BY_HAND = {
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(RATE, b1=0.8),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.sgd)(RATE),
    "measure_with_ema": lambda: optax.monitor({"x": optax.measure_with_ema(optax.tree.norm, 0.9)}),
    "scale_by_muon": lambda: contrib.scale_by_muon(
        weight_dimension_numbers={"table": contrib.MuonDimensionNumbers()}
    ),
    "selective_transform": lambda: optax.selective_transform(
        ADAM, freeze_mask={"table": False, "w": True}
    ),
}


def public_names():
    def is_factory(x):
        is_function = inspect.isfunction(x) or hasattr(x, "func")
        return is_function and "GradientTransformation" in str(
            inspect.signature(x).return_annotation
        )

    found = {k for module in (optax, contrib) for k, x in vars(module).items() if is_factory(x)}
    return {x for x in found if not x.startswith("_")} | UNANNOTATED


def make(name):
    if name in MADE_BY_HAND:
        return MADE_BY_HAND[name]()
    factory = getattr(contrib, name) if hasattr(contrib, name) else getattr(optax, name)
    if name in ARGUMENTS:
        return factory(*ARGUMENTS[name])
    takes_rate = "learning_rate" in inspect.signature(factory).parameters
    return factory(learning_rate=0.1) if takes_rate else factory()
