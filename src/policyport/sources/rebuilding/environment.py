"""What a robot run's environment does around its policy, for a checkpoint and an exported file alike."""

import re
from dataclasses import replace
from pathlib import Path

from policyport.contract.findings import Finding, left_to_user
from policyport.contract.limits import MAX_YAML_BYTES
from policyport.files.reading import head
from policyport.sources.base import Options
from policyport.steps.base import Step
from policyport.steps.observations import Normalize
from policyport.steps.preprocessing import Preprocessing


def before_normalizer(planned: Preprocessing, step: Step) -> Preprocessing:
    """Put `step` right before the normaliser, or else last."""
    steps = list(planned.steps)
    steps.insert(next((index for index, x in enumerate(steps) if isinstance(x, Normalize)), len(steps)), step)
    return replace(planned, steps=steps)


def unscaled_action(folder: Path, options: Options) -> list[Finding]:
    """Say that the action of the run in `folder` is not yet a joint target, unless a controller makes it."""
    environment = next(folder.glob("*env.yaml"), folder / "params/env.yaml")
    if options.controller or (options.env and not environment.is_file()):
        return []
    # Searched and not parsed: the file is long, and a fault in it does not concern this export.
    text = head(environment, MAX_YAML_BYTES) if environment.is_file() else b""
    if (folder / "params/deploy.yaml").is_file():
        file = "params/deploy.yaml"
    elif re.search(rb"^actions:", text, re.MULTILINE) and re.search(rb"isaaclab\.|isaac\.lab\.", text):
        file = environment.relative_to(folder).as_posix()
    else:
        file = "FILE"
    job = f"any scale and offset that the environment gives the action, which --controller {file} builds in"
    return [left_to_user("action-scale", job)]
