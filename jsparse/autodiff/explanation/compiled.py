"""Follows each argument's memory through the text of a compiled step, for `explain`.

Only the compiler knows whether an update is in place: it adds copies that no jaxpr shows, and
fuses away operations that a jaxpr does show.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"  (ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}")
_KEEP_MEMORY = ("bitcast", "opt-barrier", "add-dependency", "dynamic-update-slice")
_READ_ROWS = ("gather", "dynamic-slice")
_CHANGE_SHAPE = ("reshape", "transpose", "all-gather", "all-gather-start", "all-to-all")


@dataclasses.dataclass
class Fate:
    """What a compiled step does with one argument."""

    # Whether its memory becomes its own new value, in which only some rows are written.
    is_in_place: bool = False
    # Whether its memory goes to a result that is made of something else.
    is_given_to_another: bool = False
    # The kinds of instruction that write a whole array of its size from it.
    rewrites: list[str] = dataclasses.field(default_factory=list)


class _Instruction(NamedTuple):
    name: str
    is_root: bool
    kind: str
    shapes: list[str]
    is_tuple: bool
    inside: str  # Its parentheses: the operands, or a parameter's number.
    attributes: str


class _Origin(NamedTuple):
    argument: int
    is_same_memory: bool


# For an array, the arguments that it is a version of.
_Contents: TypeAlias = "frozenset[_Origin] | list[_Contents]"
_NOTHING: frozenset[_Origin] = frozenset()


def fates_in(text: str) -> list[Fate]:
    """For each parameter of a compiled module, from `Compiled.as_text()`."""
    found = _COMPUTATION.findall(text)
    computations = {name: [_parse(x) for x in body.splitlines()] for _, name, body in found}
    entry = next(name for is_entry, name, _ in found if is_entry)
    fates = [Fate() for x in computations[entry] if x.kind == "parameter"]
    arguments = [frozenset({_Origin(i, True)}) for i in range(len(fates))]
    results = _Follower(computations, fates).run(entry, arguments, is_fused=False)
    for result, argument in _ALIAS.findall(text.partition("\n")[0]):
        fate = fates[int(argument)]
        origins = _flat(results[int(result)] if isinstance(results, list) else results)
        fate.is_in_place = origins == arguments[int(argument)] and "copy" not in fate.rewrites
        fate.is_given_to_another = all(x.argument != int(argument) for x in origins)
    return fates


def _parse(line: str) -> _Instruction:
    match = _INSTRUCTION.match(line)
    if match is None:
        raise RuntimeError(
            f"jsparse cannot read this line of the compiled step, so upgrade jsparse: {line}"
        )
    root, name, types, kind, rest = match.groups()
    end, depth = 0, 1
    while depth:
        depth += (rest[end] == "(") - (rest[end] == ")")
        end += 1
    shapes = re.findall(r"\[([^\]]*)\]", types)
    return _Instruction(
        name, bool(root), kind, shapes, types[0] == "(", rest[: end - 1], rest[end:]
    )


def _flat(contents: _Contents) -> frozenset[_Origin]:
    return _NOTHING.union(*map(_flat, contents)) if isinstance(contents, list) else contents


def _either(options: Sequence[_Contents]) -> _Contents:
    if all(isinstance(x, list) for x in options):
        return [_either(x) for x in zip(*options, strict=False)]
    return _flat(list(options))


@dataclasses.dataclass
class _Follower:
    computations: dict[str, list[_Instruction]]
    fates: list[Fate]

    def run(self, name: str, arguments: Sequence[_Contents], is_fused: bool) -> _Contents:
        contents: dict[str, _Contents] = {}
        instructions = {x.name: x for x in self.computations[name]}
        for own in instructions.values():
            if own.kind == "parameter":
                contents[own.name] = arguments[int(own.inside)]
                continue
            names = re.findall(r"%([\w.\-]+)", own.inside)
            operands = [contents[x] for x in names]
            result = self._pass_on(own, operands, is_fused)
            is_written = result is None or own.kind == "fusion"
            if result is None:
                result = _computed(own, operands, [instructions[x] for x in names])
            contents[own.name] = result
            if is_written and not is_fused:  # Inside a fusion, only the result is ever stored.
                for origin in _flat(result):
                    if not origin.is_same_memory:
                        self.fates[origin.argument].rewrites.append(own.kind.removesuffix("-start"))
        return next(contents[x.name] for x in instructions.values() if x.is_root)

    def _pass_on(
        self, own: _Instruction, operands: list[_Contents], is_fused: bool
    ) -> "_Contents | None":
        """The result of an instruction that needs no new memory for it, or that calls others."""

        def called(*keys: str) -> list[str]:
            lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{.*?\}}|%[\w.\-]+)", own.attributes)
            return re.findall(r"%([\w.\-]+)", " ".join(lists))

        if own.kind == "tuple":
            return operands
        if own.kind == "get-tuple-element":
            index = int(re.findall(r"index=(\d+)", own.attributes)[0])
            return operands[0][index] if isinstance(operands[0], list) else operands[0]
        if own.kind in _KEEP_MEMORY:
            return operands[0]
        if own.kind == "scatter":
            return operands[: len(own.shapes)] if own.is_tuple else operands[0]
        if own.kind in ("call", "fusion"):
            (name,) = called("calls", "to_apply")
            return self.run(name, operands, is_fused or own.kind == "fusion")
        if own.kind == "while":
            return _either([operands[0], self.run(called("body")[0], operands, is_fused)])
        if own.kind == "conditional":
            names = called("true_computation", "false_computation", "branch_computations")
            pairs = zip(names, operands[1:], strict=True)
            return _either([self.run(name, [x], is_fused) for name, x in pairs])
        if own.kind == "custom-call":
            aliases = {int(i or 0): operands[int(j)] for i, j in _ALIAS.findall(own.attributes)}
            results = [aliases.get(i, _NOTHING) for i in range(len(own.shapes))]
            return results if own.is_tuple else aliases.get(0, _NOTHING)
        return None


def _computed(
    own: _Instruction, operands: list[_Contents], sources: list[_Instruction]
) -> _Contents:
    """A new array is a version of each operand that is as large."""
    return frozenset(
        _Origin(origin.argument, False)
        for contents, source in zip(operands, sources, strict=True)
        if own.kind in _CHANGE_SHAPE
        or (own.kind not in _READ_ROWS and not set(source.shapes).isdisjoint(own.shapes))
        for origin in _flat(contents)
    )
