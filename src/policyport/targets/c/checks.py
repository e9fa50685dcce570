"""What makes a reading bad, and the C that refuses it."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import Box, Leaf, leaves
from policyport.contract.training import noise_of, observed, training_of
from policyport.graph.primitives import FLOAT
from policyport.graph.program import PRODUCTS, Program, Value
from policyport.targets.c import text
from policyport.targets.c.structs import Member

PLUS_INFINITY, MINUS_INFINITY = 2, 4  # as in kernels/checks.h


@dataclass(frozen=True)
class Checks:
    """The inputs that a step checks, and the outputs that must then be finite, by their names."""

    inputs: Mapping[str, TensorSpec]
    spaces: Mapping[str, Leaf]  # of the observation's parts
    actions: Sequence[str]

    @classmethod
    def of_policy(cls, manifest: Manifest) -> Checks:
        return cls._of(manifest, manifest.signature.step_inputs)

    @classmethod
    def of_training_act(cls, manifest: Manifest) -> Checks:
        return cls._of(manifest, [*observed(manifest.signature), *noise_of(training_of(manifest))])

    @classmethod
    def _of(cls, manifest: Manifest, inputs: Iterable[TensorSpec]) -> Checks:
        signature, spaces = manifest.signature, leaves(manifest.observation_space)
        return cls(
            {spec.name: spec for spec in inputs},
            {spec.name: spaces[spec.path] for spec in signature.having(Role.OBSERVATION)},
            [spec.name for spec in signature.having(Role.ACTION)],
        )

    def scores(self, program: Program) -> list[Value]:
        """List the floats that decide a discrete choice, if infinity is legal and so may turn them into NaN.

        The choice would hide that: an argmax of NaN is an ordinary index.
        """
        if not any(map(allows_infinity, self.spaces.values())):
            return []
        found = [node.inputs[0] for node in program.nodes if node.op == "argmax"]
        # Between the last layers and a discrete action, a comparison or a cast would hide it too.
        # So would a branch, which takes its second side on NaN.
        tail = {x for name, x in program.outputs.items() if name in self.actions and x.dtype != FLOAT}
        tail |= {node.inputs[0] for node in program.nodes if node.op == "cond"}
        for node in reversed(program.nodes):
            if node.output in tail and not node.bodies and node.op not in PRODUCTS:
                tail.update(node.inputs)
                if node.output.dtype != FLOAT:
                    found += node.inputs
        return [value for value in dict.fromkeys(found) if value.dtype == FLOAT and value.node]

    def lookups(self, program: Program) -> list[tuple[Value, int]]:
        """List the computed indices, each with its table's length, if an integer may stray from its Box.

        A lookup would hide that: it clamps its index into the table.
        """
        if not any(map(_can_stray, self.spaces.values())):
            return []
        gathers = (node for node in program.nodes if node.op == "gather" and node.inputs[1].const is None)
        return [(node.inputs[1], node.inputs[0].shape[node.attrs["axis"]]) for node in gathers]

    def statements(self, struct: Iterable[Member]) -> list[str]:
        """Write the body of `pp_check_inputs`, for this struct of inputs."""
        lines = ["(void)in;", "*is_suspect = 0;"]
        for member in struct:
            if (spec := self.inputs.get(member.tensor)) is None:
                continue
            space = self.spaces.get(spec.name)
            if member.dtype == FLOAT:
                lines += text.block("", _floats(member, space))
            elif space is not None and not isinstance(space, Box):
                lines += text.block("", _if_outside(member, space, "return PP_STATUS_OUTSIDE_SPACE;"))
            elif space is not None and _can_stray(space):
                lines += text.block("", _if_outside(member, space, "*is_suspect = 1;"))
            if spec.mask_groups:
                lines += text.block("", _mask(member, spec.mask_groups))
        return [*lines, "return PP_STATUS_OK;"]


def allows_infinity(space: Leaf) -> bool:
    return space.dtype == "float32" and bool(np.isinf(space.low).any() or np.isinf(space.high).any())


def refused_infinities(space: Leaf | None, size: int) -> list[tuple[int, int, int]]:
    """List the runs of floats that refuse an infinity: each one's start, its length, and which it refuses."""
    low, high = (np.zeros(size), np.zeros(size)) if space is None else map(np.ravel, (space.low, space.high))
    refused = np.where(high == np.inf, 0, PLUS_INFINITY) | np.where(low == -np.inf, 0, MINUS_INFINITY)
    edges = [0, *(np.flatnonzero(np.diff(refused)) + 1).tolist(), size]
    runs = ((start, end - start, int(refused[start])) for start, end in itertools.pairwise(edges))
    return [run for run in runs if run[2]]


def _floats(member: Member, space: Leaf | None) -> list[str]:
    array, runs = f"in->{member.name}", refused_infinities(space, member.size)
    lines = [
        f"const int found = pp_scan({array}, {member.size});",
        "if (found & PP_HAS_NAN) return PP_STATUS_NAN;",
    ]
    if space is None or not allows_infinity(space):
        return [*lines, "if (found) return PP_STATUS_OUTSIDE_SPACE;"]
    if runs:
        lines += _table("runs", runs)
        is_outside = f"pp_is_outside({array}, found, runs, {len(runs)})"
        lines.append(f"if (found && {is_outside}) return PP_STATUS_OUTSIDE_SPACE;")
    return [*lines, "*is_suspect |= found;"]


def _can_stray(space: Leaf) -> bool:
    """Return whether this is a Box of integers, such as ids, that is narrower than its type."""
    if not isinstance(space, Box) or space.dtype not in ("int32", "uint8"):
        return False
    limits = np.iinfo(space.dtype)
    return bool((space.low > limits.min).any() or (space.high < limits.max).any())


def _if_outside(member: Member, space: Leaf, statement: str) -> list[str]:
    limits = np.iinfo(np.int32)
    bounds = np.stack([np.ravel(space.low), np.ravel(space.high)], axis=1)
    bounds = np.clip(bounds, limits.min, limits.max).astype(int)
    bounds, row = (bounds[:1], "0") if (bounds == bounds[0]).all() else (bounds, "i")
    index = f"in->{member.name}[i]"
    test = f"if ({index} < bounds[{row}][0] || {index} > bounds[{row}][1]) {statement}"
    return _table("bounds", bounds.tolist()) + text.block(f"for (int i = 0; i < {member.size}; i++)", [test])


def _mask(member: Member, groups: Sequence[int]) -> list[str]:
    search = [
        "int i = groups[group][0];",
        f"while (i < groups[group][1] && in->{member.name}[i] == 0) i++;",
        "if (i == groups[group][1]) return PP_STATUS_NO_LEGAL_ACTION;",
    ]
    return [
        *_table("groups", list(itertools.pairwise(itertools.accumulate(groups, initial=0)))),
        *text.block(f"for (int group = 0; group < {len(groups)}; group++)", search),
    ]


def _table(name: str, rows: Sequence[Sequence[int]]) -> list[str]:
    entries = ", ".join(f"{{{', '.join(map(str, row))}}}" for row in rows)
    definition = f"static const int32_t {name}[{len(rows)}][{len(rows[0])}] = {{{entries}}};"
    return textwrap.wrap(definition, 104, subsequent_indent="    ", break_on_hyphens=False)
