"""Private copies of a framework's live objects, and the state that they keep."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from policyport.contract.errors import calling_user_code
from policyport.frontends import trees
from policyport.frontends.pytorch.copies import private_copy
from policyport.frontends.pytorch.memory import holding
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.rebuilding.actor import Live
from policyport.sources.rebuilding.recurrent import from_rnn, initial_memory_of, to_rnn

_MEMORY_ATTRIBUTES = ("hidden_state", "hidden_states")


def cpu_copy(owner: Any, *inner: str) -> Any:
    """Copy a runner, agent or player, and the plain objects in its attributes `inner`, to act on the CPU.

    Each copy has modules of its own, and shares the rest with the original, such as its environment.
    """
    originals = [owner, *(getattr(owner, name) for name in inner)]
    held = [{name: x for name, x in vars(part).items() if isinstance(x, nn.Module)} for part in originals]
    modules = private_copy(nn.ModuleList(nn.ModuleList(part.values()) for part in held))
    copies = [
        with_attributes(part, device=torch.device("cpu"), **dict(zip(names, own, strict=True)))
        for part, names, own in zip(originals, held, modules, strict=True)
    ]
    return with_attributes(copies[0], **dict(zip(inner, copies[1:], strict=True)))


def with_attributes(thing: Any, **attributes: Any) -> Any:
    duplicate = copy.copy(thing)
    vars(duplicate).update(attributes)
    return duplicate


def flat(tree: Any) -> torch.Tensor:
    """Join the parts of each row into one vector."""
    return torch.cat([x.reshape(x.shape[0], -1) for x in trees.arrays(tree).values()], 1)


def zero_state(sizes: Iterable[Sequence[int]], names: Iterable[str] = "hc") -> dict[str, np.ndarray]:
    """Name the state of recurrent layers, from its `sizes` with the batch axis second."""
    return {name: np.zeros((x[0], x[2]), np.float32) for name, x in zip(names, sizes, strict=False)}


def as_hidden(state: Mapping[str, Any]) -> list[torch.Tensor]:
    """Lay out each part of a step's state, or of `zero_state`, with the batch axis second."""
    return [
        to_rnn(state, [name]) if torch.is_tensor(x) else torch.tensor(x[:, np.newaxis])
        for name, x in state.items()
    ]


class AttributeMemory:
    """Wrappers of an `rnn` keep its state in an attribute, where None starts an episode. This exposes it."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._names, self._start = module, dict[str, list[str]](), dict[str, np.ndarray]()
        self._rnns = {
            f"{path}.{name}": part.rnn
            for path, part in module.named_modules()
            for name in _MEMORY_ATTRIBUTES
            if name in vars(part) and isinstance(getattr(part, "rnn", None), nn.RNNBase)
        }

    def dry_run(self, act: Callable[[], Any]) -> Any:
        """Act once, to learn which of the attributes acting uses, and return the action."""
        fix = "Check any sizes that you gave. For a method with more arguments, pass it with example=."
        with (
            calling_user_code("The policy fails on its observation", fix),
            torch.no_grad(),
            holding(self._module, dict.fromkeys(self._rnns)) as kept,
        ):
            action = act()
        for index, place in enumerate(place for place, value in kept.items() if value is not None):
            start = initial_memory_of(self._rnns[place], f"{index}_" if index else "")
            self._names[place] = list(start)
            self._start |= start
        return action

    def as_live(
        self,
        act: Callable[[Any, StepInput], StepOutput],
        infer: Callable[[Any, bool], Any],
        normalizers: Sequence[Any],
    ) -> Live:
        """Give explicit state to a step and to an inference call that leave it in the attributes."""

        def step(module: Any, inputs: StepInput) -> StepOutput:
            output, state = self._call(module, inputs.state, lambda: act(module, inputs))
            return replace(output, next_state=state)

        def inference(observation: Any, state: Any, sample: bool) -> tuple[Any, Any]:
            return self._call(self._module, state, lambda: infer(observation, sample))

        return Live(step, inference, normalizers, self._start)

    def _call(self, module: nn.Module, state: Any, act: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        held = {place: to_rnn(state, names) if state else None for place, names in self._names.items()}
        with holding(module, held) as kept:
            result = act()
        parts = (from_rnn(kept[place], names) for place, names in self._names.items())
        return result, {name: x for part in parts for name, x in part.items()}
