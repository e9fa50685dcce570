"""Describing a TorchScript module, with whatever it remembers as explicit state."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from policyport.contract.errors import InputError, first_line
from policyport.contract.findings import note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.frontends import trees
from policyport.frontends.pytorch.calling import Tensors, as_tensors
from policyport.frontends.pytorch.greedy import neutral_draws
from policyport.frontends.step import StepOutput
from policyport.frontends.torchscript.calling import Call, copied, find_call
from policyport.frontends.torchscript.loading import Saved
from policyport.frontends.torchscript.network import TorchScriptNetwork
from policyport.frontends.torchscript.stepping import ARGUMENT, start_episode
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.torchscript.archive import for_the_cpu
from policyport.steps.preprocessing import plan_preprocessing


def describe_script(thing: Any, options: Options) -> LoadedPolicy:
    saved = _saved(thing)
    example = trees.with_arrays(options.example)
    preprocessing = plan_preprocessing(options, example=example)
    template = preprocessing.network_row() if example is None else example
    row = as_tensors(preprocessing.network_row())
    call = find_call(saved, template, row, options.example_state)
    saved, stepper = start_episode(saved, call, row, options.facts)
    network, name = TorchScriptNetwork(saved, stepper, row), stepper.module.original_name

    findings = []
    if inside := [attribute for attribute in stepper.later if attribute != ARGUMENT]:
        text = f"What the module keeps in {', '.join(inside)} is now state."
        findings.append(note("memory-is-state", text))
    if call.state_arguments and options.example_state is None:
        text = f"The state that forward takes starts as {call.first_state_origin}."
        findings.append(note("initial-state", text))
    return LoadedPolicy(
        Provenance("torchscript", name, versions=versions("torch")),
        preprocessing,
        network,
        _Reference(saved, call, remembers=bool(stepper.later), draws=options.request.sample),
        network.output_space,
        is_bare=True,
        stages=[Stage("network", name)],
        initial_state=network.initial_state,
        reads_started=network.reads_started,
        findings=findings,
    )


def only_shape(path: Path) -> tuple[int, ...] | None:
    """Give the width of the first recurrent or linear layer, if the module runs on that and on no more."""
    saved = _saved(path)
    weights = saved.load().state_dict()
    first = [x for end in ("weight_ih_l0", "weight") for name, x in weights.items() if name.endswith(end)]
    if not first or first[0].ndim != 2:
        return None

    def runs_on(width: int) -> bool:
        with suppress(RuntimeError, torch.jit.Error), torch.no_grad():
            saved.load()(torch.zeros(1, width))
            return True
        return False

    width = first[0].shape[1]
    return (width,) if runs_on(width) and not runs_on(width + 1) else None


def _saved(source: Any) -> Saved:
    if isinstance(source, Path):
        return Saved(for_the_cpu(source.read_bytes(), str(source)), str(source))
    try:
        data = source.save_to_buffer()
    except RuntimeError as error:
        raise InputError(
            f"The TorchScript module calls Python, or cannot be saved ({first_line(error)}). "
            "Pass the torch.nn.Module that it was made from."
        ) from error
    return Saved(for_the_cpu(data, "The module"), "The module")


@dataclass(frozen=True, eq=False)
class _History:
    observations: tuple[Tensors, ...]


class _Reference:
    """The reference reloads the file for each episode and sets no attribute, so that missed state shows."""

    def __init__(self, saved: Saved, call: Call, remembers: bool, draws: bool) -> None:
        self._draws = draws
        self._saved, self._call, self._remembers = saved, call, remembers
        self._restart()

    def __call__(self, query: ReferenceInput) -> StepOutput:
        earlier = query.state.observations if query.state else ()
        if self._remembers and (query.state is None or query.state is not self._latest):
            self._restart()
            with neutral_draws(self._draws):
                for past in earlier:
                    self._step(past)
        observation = as_tensors(query.observation)
        self._latest: _History | None = None  # should this step fail halfway
        with neutral_draws(self._draws and not query.sample):
            output = copied(self._step(observation))
        self._latest = _History((*earlier, observation) if self._remembers else ())
        return StepOutput(output, self._latest)

    def _restart(self) -> None:
        self._module, self._state, self._latest = self._saved.load(), copied(self._call.first_state), None

    def _step(self, observation: Tensors) -> Any:
        with torch.no_grad():
            output, self._state = self._call(self._module, observation, self._state)
        return output
