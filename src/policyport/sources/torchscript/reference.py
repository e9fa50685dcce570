"""Acting with the TorchScript module itself, which keeps its memory in its own way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from policyport.sources.module import trees
from policyport.sources.module.calling import Tensors
from policyport.sources.pytorch.neutral import neutral_draws
from policyport.sources.torchscript.calling import Call, copied
from policyport.sources.torchscript.loading import Saved
from policyport.spec import spaces
from policyport.spec.reference import Answer, Query


@dataclass(frozen=True, eq=False)
class _History:
    observations: tuple[Tensors, ...]


class Player:
    """Never sets an attribute, so state that capture has missed shows: each episode loads the file anew."""

    def __init__(self, saved: Saved, call: Call, space: spaces.Space, remembers: bool, draws: bool) -> None:
        self._draws = draws
        self._saved, self._call, self._space, self._remembers = saved, call, space, remembers
        self._restart()

    def __call__(self, query: Query) -> Answer:
        earlier = query.state.observations if query.state else ()
        if self._remembers and query.state is not self._latest:
            self._restart()
            with neutral_draws(self._draws):
                for past in earlier:
                    self._step(past)
        parts = spaces.flatten(self._space, query.observation)
        observation = {path: torch.tensor(x) for path, x in parts.items()}
        with neutral_draws(self._draws and not query.sample):
            output = trees.arrays(self._step(observation))
        self._latest: _History | None = _History((*earlier, observation) if self._remembers else ())
        return Answer({path: trees.as_numpy(x).copy() for path, x in output.items()}, self._latest)

    def _restart(self) -> None:
        self._module, self._state, self._latest = self._saved.load(), copied(self._call.first_state), None

    def _step(self, observation: Tensors) -> Any:
        with torch.no_grad():
            output, self._state = self._call(self._module, observation, self._state)
        return output
