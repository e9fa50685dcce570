"""Turn a module that keeps its memory inside into a pure function of the observation and that memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.frontends import trees
from policyport.frontends.patches import own_randomness
from policyport.frontends.purity.values import with_numbers
from policyport.frontends.pytorch.calling import Tensors
from policyport.frontends.pytorch.recording import cause
from policyport.frontends.pytorch.resets import find_resets, left_to_zero, reset, resets_of_memory
from policyport.frontends.torchscript.calling import Call, copied
from policyport.frontends.torchscript.loading import Saved, attributes, set_attribute

ARGUMENT = ""  # the name, among the attributes, of the state that forward takes and returns
Memory = dict[str, Any]

_REHEARSAL_STEPS = 4
_PLAIN_TYPES = ("IntType", "FloatType", "NumberType", "BoolType", "StringType")
_REPORTS = ("prim::Print", "aten::warn")


@dataclass(frozen=True)
class Stepper:
    module: torch.jit.ScriptModule
    call: Call
    first: Memory  # as an episode starts
    later: Memory  # laid out as it is at every other step

    def __call__(self, observation: Tensors, memory: Memory) -> tuple[Any, Memory]:
        memory = copied(memory)
        for name in memory.keys() - {ARGUMENT}:
            set_attribute(self.module, name, memory[name])
        output, state = self.call(self.module, observation, memory.get(ARGUMENT))
        after = _among(attributes(self.module) | {ARGUMENT: state}, memory)
        _check_steady([self.later, after])
        return output, after

    @property
    def starts_differently(self) -> bool:
        """Tell whether the first step runs other code, say because the memory is None until then."""
        return _layout(self.first) != _layout(self.later)


def start_episode(saved: Saved, call: Call, row: Tensors, facts: Facts) -> tuple[Saved, Stepper]:
    """Save the module anew as it is when an episode starts, and find its memory."""
    given, candidates = saved, find_resets(saved.load(), saved.load)
    saved = _after(given, candidates)
    stepper = find_memory(saved, call, row)
    inside = [name for name in stepper.later if name != ARGUMENT]
    if not inside:
        return given, find_memory(given, call, row) if candidates else stepper

    def after_reset(memory: Mapping[str, Any], methods: Sequence[str]) -> Memory:
        probe = saved.load()
        for name, value in memory.items():
            set_attribute(probe, name, value)
        reset(probe, methods)
        return _among(attributes(probe), inside)

    resets = resets_of_memory(stepper.module, candidates, _among(stepper.later, inside), after_reset)
    if resets != candidates:
        saved = _after(given, resets)
        stepper = find_memory(saved, call, row)
    if zeros := left_to_zero(_among(stepper.later, inside), after_reset, stepper.first, resets, facts):
        module = saved.load()
        for name in zeros:
            set_attribute(module, name, with_numbers(stepper.first[name], 0))
        saved = Saved(module.save_to_buffer(), saved.origin)
        stepper = find_memory(saved, call, row)
    return saved, stepper


def _after(saved: Saved, resets: Sequence[str]) -> Saved:
    if not resets:
        return saved
    module = saved.load()
    with own_randomness(0):
        reset(module, resets)
    return Saved(module.save_to_buffer(), saved.origin)


def find_memory(saved: Saved, call: Call, row: Tensors) -> Stepper:
    """Play a few steps, and see which attributes they write to."""
    module, state = saved.load(), copied(call.first_state)
    untouched = attributes(saved.load())
    marks, generator = _marks(attributes(module)), torch.Generator().manual_seed(0)
    written, history = set(), []
    for step in range(_REHEARSAL_STEPS):
        observation = {
            path: torch.randn(x.shape, generator=generator) if x.is_floating_point() else x
            for path, x in row.items()
        }
        try:
            with torch.no_grad():
                state = call(module, observation, state)[1]
        except Exception as error:
            raise InputError(
                f"The module fails at step {step + 1} of an episode ({cause(error)}). Check --obs-shape, and "
                "that its state is sized for one environment."
            ) from error
        held = attributes(module)
        written |= {name for name, mark in _marks(held).items() if not _same_marks(mark, marks[name])}
        history.append(copied(_among(held, written)) | {ARGUMENT: copied(state)})
    written |= _set_in_branches(module, held)
    counters = (name for name in written if isinstance(held[name], (int, float)))
    logged = {name for name in counters if _is_only_logged(module, name)}
    names = [name for name in untouched if name in written - logged]
    if call.state_arguments:
        names.append(ARGUMENT)
    memories = [_among(untouched | memory, names) for memory in history]
    _check_steady(memories)
    return Stepper(module, call, _among(untouched | {ARGUMENT: call.first_state}, names), memories[0])


def _set_in_branches(module: torch.jit.ScriptModule, held: Memory) -> set[str]:
    """Name the attributes that a branch assigns to, which a few steps may never reach."""
    graph = module.inlined_graph
    inner = (node for branch in graph.findAllNodes("prim::If") for node in _inside(branch))
    names = {node.s("name") for node in inner if node.kind() == "prim::SetAttr"}
    return {name for name in held if name.rpartition(".")[2] in names}


def _check_steady(memories: list[Memory]) -> None:
    for name, value in memories[0].items():
        if any(_layout(memory[name]) != _layout(value) for memory in memories):
            problem = "changes its shape" if trees.arrays(value) else "is a plain value that changes"
            raise InputError(
                f"The module's state `{name or 'argument'}` {problem} from step to step, which a graph would "
                "freeze. Keep it in a tensor of one shape, and save the module again."
            )


def _among(values: Memory, names: Any) -> Memory:
    return {name: values[name] for name in names}


def _marks(values: Memory) -> dict[str, list[tuple[Any, int]]]:
    """List each leaf with PyTorch's count of writes to it, which shows one even where the values stay."""
    return {
        name: [(leaf, getattr(leaf, "_version", 0)) for leaf in pytree.tree_leaves(value)]
        for name, value in values.items()
    }


def _same_marks(now: list[tuple[Any, int]], before: list[tuple[Any, int]]) -> bool:
    return len(now) == len(before) and all(
        (a is b and count == earlier) if isinstance(a, torch.Tensor) else _plain(a) == _plain(b)
        for (a, count), (b, earlier) in zip(now, before, strict=True)
    )


def _plain(leaf: Any) -> Any:
    """Reduce a tensor to its shape and type, and a number, flag or string to its value."""
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape), leaf.dtype
    return repr(leaf) if isinstance(leaf, (int, float, str)) else type(leaf)


def _layout(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = pytree.tree_flatten(tree)
    return list(map(_plain, leaves)), structure


def _is_only_logged(module: torch.jit.ScriptModule, name: str) -> bool:
    """Tell whether the attribute `name` leads nowhere but to its own next value, and to messages."""
    graph, own = module.inlined_graph, name.rpartition(".")[2]
    reads = [node.output() for node in graph.findAllNodes("prim::GetAttr") if node.s("name") == own]

    def is_harmless(value: Any) -> bool:
        return value.type().kind() in _PLAIN_TYPES and all(leads_nowhere(use.user) for use in value.uses())

    def leads_nowhere(node: Any) -> bool:
        if node.kind() == "prim::SetAttr":
            return bool(node.s("name") == own)
        if node.kind() == "prim::If":
            return all(map(_is_silent, _inside(node))) and all(map(is_harmless, node.outputs()))
        return node.kind() in _REPORTS or (_is_pure(node) and all(map(is_harmless, node.outputs())))

    return all(map(is_harmless, reads))


def _inside(node: Any) -> Iterator[Any]:
    for block in node.blocks():
        for inner in block.nodes():
            yield inner
            yield from _inside(inner)


def _is_pure(node: Any) -> bool:
    return node.kind().startswith("aten::") and node.outputsSize() > 0 and "!" not in node.schema()


def _is_silent(node: Any) -> bool:
    return node.kind() in (*_REPORTS, "prim::Constant", "prim::GetAttr", "prim::If") or _is_pure(node)
