"""Translates a row rule's jaxpr into the short program that the native row update runs.

`rule.h` describes the machine. What does not depend on the row, such as Adam's bias correction,
is computed once by XLA and enters the program as a scalar.
"""

import collections
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jsparse._core.jaxprs import Equation, Jaxpr, Value, bind, evaluate_inlined, type_of

# The same limits stand in `rule.h`.
_MOST_ARRAYS, _MOST_INSTRUCTIONS, _MOST_REGISTERS = 8, 128, 48
# A higher power than this is quicker as such than as a product.
_MOST_FACTORS = 8

# In the order of `Op` in `rule.h`.
Op = enum.IntEnum(
    "Op",
    "ADD SUBTRACT MULTIPLY DIVIDE MINIMUM MAXIMUM POWER LESS LESS_EQUAL EQUAL NOT_EQUAL NEGATE ABS "
    "SIGN SQRT EXP LOG SELECT ROW_SUM EXPM1 MULTIPLY_ADD DIVIDE_BY_ROOT",
    start=0,
)

_OPS = {
    "add": Op.ADD,
    "add_any": Op.ADD,
    "sub": Op.SUBTRACT,
    "mul": Op.MULTIPLY,
    "div": Op.DIVIDE,
    "min": Op.MINIMUM,
    "max": Op.MAXIMUM,
    "and": Op.MINIMUM,
    "or": Op.MAXIMUM,
    "pow": Op.POWER,
    "lt": Op.LESS,
    "le": Op.LESS_EQUAL,
    "eq": Op.EQUAL,
    "ne": Op.NOT_EQUAL,
    "neg": Op.NEGATE,
    "abs": Op.ABS,
    "sign": Op.SIGN,
    "sqrt": Op.SQRT,
    "exp": Op.EXP,
    "expm1": Op.EXPM1,
    "log": Op.LOG,
}
_MIRRORED = {"gt": Op.LESS, "ge": Op.LESS_EQUAL}
# A register holds a row or one number alike, and a boolean as 0 or 1, so these change nothing.
_IDENTITIES = {"broadcast_in_dim", "convert_element_type", "copy", "stop_gradient", "squeeze"}
_REDUCTIONS = {"reduce_sum", "reduce_or", "reduce_and"}


class Program(NamedTuple):
    instructions: np.ndarray  # Five bytes each: op, result and three operands.
    results: np.ndarray  # The register that holds each array's new value, then each report.
    num_registers: int
    scalars: Array


class _UntranslatableError(Exception):
    """The rule does something that the machine cannot."""


class _Node:
    """A value that lives in a register."""

    def __init__(self, op: Op | None = None, operands: Sequence["_Node"] = ()) -> None:
        self.op, self.operands = op, operands


def translate(rule: Jaxpr, constants: Sequence[Array]) -> Program | None:
    """The program for a jaxpr from (gradient, *rows) to new rows; None if there is none."""
    row, *others = map(type_of, rule.invars)
    # A register would round an integer, and holds a whole row or one number.
    types = [*others, *map(type_of, rule.outvars)]
    if any(x.dtype != row.dtype or x.size not in (1, row.size) for x in types):
        return None
    translator, inputs = _Translator(row), [_Node() for _ in rule.invars]
    try:
        results = evaluate_inlined(rule, constants, inputs, translator.equation)
        outputs = [translator.node(x) for x in results]
        translator.fuse(outputs)
        return translator.assemble(inputs, outputs)
    except _UntranslatableError:
        return None


class _Translator:
    def __init__(self, row: ShapedArray) -> None:
        self.row = row
        self.instructions: list[_Node] = []
        self.scalars: dict[int | str, tuple[_Node, Value]] = {}

    def node(self, value: Value) -> _Node:
        if isinstance(value, _Node):
            return value
        if jnp.size(value) != 1:
            raise _UntranslatableError
        key = id(value) if isinstance(value, Array) else repr(np.asarray(value).item())
        return self.scalars.setdefault(key, (_Node(), value))[0]

    def emit(self, op: Op, *operands: Value) -> _Node:
        self.instructions.append(_Node(op, [self.node(x) for x in operands]))
        return self.instructions[-1]

    def equation(self, equation: Equation, operands: list[Value]) -> Sequence[Value]:
        types = [type_of(x) for x in (*equation.invars, *equation.outvars)]
        if equation.effects:
            raise _UntranslatableError
        if all(x.size == 1 for x in types) and not any(isinstance(x, _Node) for x in operands):
            return bind(equation, operands)
        fits = [x.size in (1, self.row.size) for x in types]
        if not all(fits) or types[-1].dtype not in (self.row.dtype, bool):
            raise _UntranslatableError
        return [self.operation(equation, operands, types)]

    def operation(
        self, equation: Equation, operands: list[Value], types: list[ShapedArray]
    ) -> _Node:
        name, params, first = equation.primitive.name, equation.params, operands[0]
        if name == "convert_element_type" and types[-1].dtype == bool:
            return self.emit(Op.NOT_EQUAL, first, 0)
        keeps_order = name in _REDUCTIONS or (name == "reshape" and not params["dimensions"])
        if name in _IDENTITIES or (keeps_order and types[0].size == types[-1].size):
            return self.node(first)
        if name in _OPS:
            return self.emit(_OPS[name], *operands)
        if name in _MIRRORED:
            return self.emit(_MIRRORED[name], *reversed(operands))
        if name == "select_n" and len(operands) == 3:
            return self.emit(Op.SELECT, *operands)
        if name == "reduce_sum":
            return self.emit(Op.ROW_SUM, first)
        if name == "reduce_or":
            return self.emit(Op.NOT_EQUAL, self.emit(Op.ROW_SUM, first), 0)
        if name == "reduce_and":
            return self.emit(Op.EQUAL, self.emit(Op.ROW_SUM, self.emit(Op.EQUAL, first, 0)), 0)
        if name == "is_finite":
            return self.emit(Op.LESS, self.emit(Op.ABS, first), math.inf)
        if name == "not":
            return self.emit(Op.EQUAL, first, 0)
        if name == "rsqrt":
            return self.emit(Op.DIVIDE, 1, self.emit(Op.SQRT, first))
        if name == "clamp":
            return self.emit(Op.MINIMUM, self.emit(Op.MAXIMUM, first, operands[1]), operands[2])
        if name == "square":
            return self.emit(Op.MULTIPLY, first, first)
        if name == "integer_pow" and 1 <= params["y"] <= _MOST_FACTORS:
            multiply = functools.partial(self.emit, Op.MULTIPLY)
            return functools.reduce(multiply, [self.node(first)] * params["y"])
        if name == "integer_pow":
            return self.emit(Op.POWER, first, params["y"])
        raise _UntranslatableError

    def fuse(self, outputs: list[_Node]) -> None:
        """Joins common sequences, since each instruction is a pass over its registers."""
        uses = collections.Counter([*outputs, *(x for n in self.instructions for x in n.operands)])
        scalars = dict(self.scalars.values())
        # A value that is one number a row is cheaper to compute by itself.
        has_row_sums = any(node.op is Op.ROW_SUM for node in self.instructions)

        def is_only(node: _Node, op: Op) -> bool:
            return node.op is op and uses[node] == 1

        def join(node: _Node, op: Op, operands: list[_Node], *inner: _Node) -> None:
            node.op, node.operands = op, operands
            self.instructions = [x for x in self.instructions if x not in inner]

        for node in self.instructions:
            if node.op is Op.DIVIDE and is_only(total := node.operands[1], Op.ADD):
                for root, eps in itertools.permutations(total.operands):
                    if is_only(root, Op.SQRT) and (not has_row_sums or node.operands[0] in scalars):
                        operands = [node.operands[0], *root.operands, eps]
                        join(node, Op.DIVIDE_BY_ROOT, operands, total, root)
                        break
            elif node.op is Op.ADD:
                for product, other in itertools.permutations(node.operands):
                    if is_only(product, Op.MULTIPLY):
                        join(node, Op.MULTIPLY_ADD, [*product.operands, other], product)
                        break

    def assemble(self, inputs: list[_Node], outputs: list[_Node]) -> Program:
        """Gives each value a register, reusing the dead ones so that few stay in the cache."""
        scalars = dict(self.scalars.values())
        registers = {node: number for number, node in enumerate([*inputs, *scalars])}
        last_use: dict[_Node, float] = {}
        for position, node in enumerate(self.instructions):
            last_use.update(dict.fromkeys(node.operands, position))
        last_use.update(dict.fromkeys([*outputs, *scalars], math.inf))
        count, free, code = len(registers), list[int](), []
        for position, node in enumerate(self.instructions):
            if not free:
                free.append(count)
                count += 1
            registers[node] = free.pop()
            operands = [registers[x] for x in node.operands]
            code.append([node.op, registers[node], *(operands * 3)[:3]])
            dead = (x for x in dict.fromkeys(node.operands) if last_use[x] == position)
            free.extend(registers[x] for x in dead)
        if len(outputs) > _MOST_ARRAYS or len(code) > _MOST_INSTRUCTIONS or count > _MOST_REGISTERS:
            raise _UntranslatableError
        values = [jnp.asarray(x).astype(self.row.dtype).reshape(()) for x in scalars.values()]
        return Program(
            np.array(code, np.uint8).ravel(),
            np.array([registers[x] for x in outputs], np.uint8),
            count,
            # An empty constant inside `shard_map` crashes the compiler of jaxlib 0.11.2.
            jnp.stack(values) if values else jnp.zeros(0, self.row.dtype),
        )
