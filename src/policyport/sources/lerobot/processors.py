"""LeRobot's two pipelines of processor steps: loading them, and refusing a step that is not built in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lerobot import processor
from lerobot.processor import PolicyProcessorPipeline, ProcessorStepRegistry
from lerobot.utils.constants import OBS_ENV_STATE, OBS_STATE

from policyport.contract.errors import InputError, as_input_error
from policyport.environments.classes import kinds
from policyport.files.reading import read_json
from policyport.frontends.patches import importable
from policyport.sources import torch_weights
from policyport.sources.lerobot.folder import POSTPROCESSOR_FILE, PREPROCESSOR_FILE

# Those of LeRobot's steps that are built in, and what the manifest calls each that changes a number.
BUILT_IN = {
    "IdentityProcessorStep": "",
    "AddBatchDimensionProcessorStep": "",
    "DeviceProcessorStep": "",
    "RenameObservationsProcessorStep": "",
    "NormalizerProcessorStep": "normalize",
    "UnnormalizerProcessorStep": "unnormalize",
    "ImageCropResizeProcessorStep": "crop and resize",
    "JointAffineProcessorStep": "scale joints",
    "JointReorderProcessorStep": "reorder joints",
    "RelativeActionsProcessorStep": "",
    "AbsoluteActionsProcessorStep": "absolute actions",
}
_RENAMED = {"delta_actions_processor": "relative_actions_processor"}  # after 0.5.1
_OF_ACTIONS = {
    "to_transition": processor.policy_action_to_transition,
    "to_output": processor.transition_to_policy_action,
}


@dataclass(frozen=True)
class Processors:
    pre: Any
    post: Any

    @property
    def steps(self) -> list[Any]:
        return [*self.pre.steps, *self.post.steps]

    def of_kind(self, kind: type) -> list[Any]:
        return [step for step in self.steps if isinstance(step, kind)]

    def taken_keys(self, config: Any) -> list[str]:
        """List the features that can reach the action. A user's own step may read any."""
        has_own_step = any(not _dotted(type(step)).startswith("lerobot.") for step in self.pre.steps)
        return list(config.input_features) if has_own_step else network_keys(config)

    @property
    def relative(self) -> Any:
        """Give the step that holds the anchor of relative actions, if actions are relative."""
        absolute = self.of_kind(processor.AbsoluteActionsProcessorStep)
        return next((step.relative_step for step in absolute if step.enabled), None)


def network_keys(config: Any) -> list[str]:
    """List the features that the network reads, in the order of the config."""
    read = (OBS_STATE, OBS_ENV_STATE, *config.image_features)
    return [key for key in config.input_features if key in read]


def from_files(saved: Path, config: Any, trust: bool) -> Processors:
    """Load the pipelines of a saved policy. The old format has none, and gets the usual ones."""
    if not any((saved / name).exists() for name in (PREPROCESSOR_FILE, POSTPROCESSOR_FILE)):
        return _prepared(Processors(*processor.make_default_pre_post_processors(config)))
    pre = _read(saved / PREPROCESSOR_FILE, trust)
    post = _read(saved / POSTPROCESSOR_FILE, trust, **_OF_ACTIONS)
    return _prepared(Processors(pre, post))


def from_live(pre: Any, post: Any) -> Processors:
    if not all("DataProcessorPipeline" in kinds(pipeline) for pipeline in (pre, post)):
        raise InputError(
            "After the policy come its preprocessor and postprocessor, from make_pre_post_processors."
        )
    for step in (*pre.steps, *post.steps):
        _require_built_in(_dotted(type(step)), "The policy's processors", trust=True)
    return _prepared(Processors(pre, post))


def _read(file: Path, trust: bool, **converters: Any) -> Any:
    config, known = read_json(file), ProcessorStepRegistry.list()
    with as_input_error(f"{file} is not a valid pipeline", "Correct it, or save the policy again."):
        for entry in config["steps"]:
            if (name := entry.get("registry_name")) in _RENAMED:
                name = entry["registry_name"] = _RENAMED[name]
            if name and name not in known:
                raise InputError(
                    f"{file} has the step {name}, which is not LeRobot's. Import its code, and export from "
                    "Python with trust=True."
                )
            _require_built_in(
                _dotted(ProcessorStepRegistry.get(name)) if name else entry["class"], file, trust
            )
            if "device" in entry.get("config", {}):
                entry["config"]["device"] = "cpu"
        with importable(Path.cwd()):
            pipeline = PolicyProcessorPipeline.from_config(config, trust_remote_code=trust, **converters)
        for step, entry in zip(pipeline.steps, config["steps"], strict=True):
            state = file.with_name(entry["state_file"]) if "state_file" in entry else None
            if state and (
                state.exists() or "_NormalizationMixin" not in kinds(step)
            ):  # or else it is asked for
                step.load_state_dict(torch_weights.load_file(state, trust=False))
    return pipeline


def _dotted(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _require_built_in(dotted: str, origin: object, trust: bool) -> None:
    """Refuse a step before it is built, since some download a model then. A user's own is traced."""
    name = dotted.rpartition(".")[2]
    if not dotted.startswith("lerobot."):
        if not trust:
            raise InputError(
                f"{origin} names the class {dotted}, which is not LeRobot's and would run code when loaded. "
                "If you trust where it came from, pass --trust."
            )
    elif name not in BUILT_IN:
        raise InputError(
            f"{origin}: the step {name} cannot be built in. Take it out of the pipeline, and apply it "
            "yourself if acting needs it."
        )


def _prepared(processors: Processors) -> Processors:
    """Have the steps work in float32 on the CPU, and tie absolute actions to their anchor."""
    for step in processors.of_kind(processor.DeviceProcessorStep):
        vars(step).update(vars(processor.DeviceProcessorStep("cpu")))
    for step in processors.of_kind(processor.normalize_processor._NormalizationMixin):
        step.to("cpu", torch.float32)
    relative = next(iter(processors.of_kind(processor.RelativeActionsProcessorStep)), None)
    absolute = [x for x in processors.of_kind(processor.AbsoluteActionsProcessorStep) if x.enabled]
    if bool(absolute) != bool(relative and relative.enabled):
        raise InputError(
            "Relative actions need relative_actions_processor before the policy and "
            "absolute_actions_processor after it, and only one of them is enabled. Enable both, or neither."
        )
    for step in absolute:
        step.relative_step = relative
    return processors
