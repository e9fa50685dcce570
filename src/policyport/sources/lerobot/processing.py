"""The step that traces LeRobot's own processors: on each frame of the history, and on the planned chunk."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lerobot.processor import RelativeActionsProcessorStep

from policyport.contract import spaces
from policyport.contract.errors import calling_user_code
from policyport.contract.manifest import Stage
from policyport.contract.spaces import Box, KeyPath, Space
from policyport.frontends import trees
from policyport.frontends.pytorch.network import trace_function
from policyport.sources.lerobot.processors import BUILT_IN, Processors
from policyport.steps.base import State, Step, Tree
from policyport.steps.preprocessing import row_within

_MOST_JOINTS = 4096  # of a made-up anchor, of which only the first are read


@dataclass(frozen=True)
class Processing(Step):
    """It has no original of its own, since the reference is LeRobot's whole way of acting."""

    processors: Processors
    places: Mapping[str, KeyPath]  # of each key that the preprocessor takes
    cameras: Sequence[str]  # among those keys
    features: Sequence[str]  # that the network reads of what it gives

    @property
    def stages_in(self) -> Sequence[Stage]:
        images = [Stage("scale", "images to [0, 1], and to channels-first")] if self.cameras else []
        return [*images, *_stages(self.processors.pre)]

    @property
    def stages_out(self) -> Sequence[Stage]:
        return _stages(self.processors.post)

    def observation_space(self, outer: Space) -> Space:
        problem = f"The preprocessor fails on {spaces.describe(outer)}"
        with calling_user_code(problem, "Check that it belongs to this policy."):
            batch, _ = self._preprocess(
                _Held(self.processors), trees.map_arrays(torch.from_numpy, row_within(outer))
            )
        return trees.space_of({key: x[0].numpy() for key, x in batch.items()})

    def action_space(self, inner: Space) -> Box:
        """Describe one action of a chunk. A step may pick other joints than the network plans."""
        (planned,), held = spaces.leaves(inner).values(), _Held(self.processors)
        with calling_user_code("The postprocessor fails", "Check that it belongs to this policy."):
            chunk = torch.zeros(1, 1, *planned.shape)
            return spaces.box(_postprocess(held, (chunk, torch.zeros(1, _MOST_JOINTS))).shape[2:])

    def observe(self, observation: Tree, state: State) -> Tree:
        batch, anchor = trace_function(_Held(self.processors), self._preprocess, observation)
        state.one_row_only = True
        if anchor is not None:
            state["anchor"] = anchor
        return batch

    def act(self, action: Tree, state: State) -> Tree:
        return trace_function(_Held(self.processors), _postprocess, (action, state.get("anchor")))

    def _preprocess(
        self, held: "_Held", history: Tree
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
        """Process the frames of one row as a batch. Also gives the newest state, if actions are relative."""
        frames = {key: spaces.pick(history, path)[0] for key, path in self.places.items()}
        frames |= {key: frames[key].permute(0, 3, 1, 2).float() / 255 for key in self.cameras}
        batch, relative = held.processors.pre(frames), held.processors.relative
        anchor = relative.get_cached_state()[-1:] if relative else None
        held.forget()
        return {key: batch[key].unsqueeze(0) for key in self.features}, anchor


class _Held(torch.nn.Module):
    """A copy of the processors, in which any memory of a user's own step is then looked for."""

    def __init__(self, processors: Processors) -> None:
        super().__init__()
        self.processors = copy.deepcopy(processors)
        for step in self.processors.of_kind(RelativeActionsProcessorStep):
            step.bind_action_queue(None)

    def forget(self) -> None:
        for step in self.processors.of_kind(RelativeActionsProcessorStep):
            step.reset()


def _postprocess(held: _Held, given: tuple[torch.Tensor, torch.Tensor | None]) -> torch.Tensor:
    chunk, anchor = given
    if relative := held.processors.relative:
        relative._last_state = anchor
    actions = held.processors.post(chunk)
    held.forget()
    return actions


def _stages(pipeline: Any) -> list[Stage]:
    names = [type(step).__name__ for step in pipeline.steps if getattr(step, "enabled", True)]
    return [Stage(BUILT_IN.get(name, "processor"), name) for name in names if BUILT_IN.get(name) != ""]
