"""From a saved config.json to LeRobot's own config, with no default that a release has changed."""

import dataclasses
from pathlib import Path
from typing import Any

import draccus
from lerobot.configs import PreTrainedConfig

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts
from policyport.contract.settings import CHUNK_STEPS, UNUSED_OPTIONS
from policyport.sources.lerobot import folder
from policyport.sources.lerobot.options import CHANGED_DEFAULTS, PLAYED

# None of these changes the action once the weights are loaded, and some would download or compile.
_FOR_EXPORT = {
    "device": "cpu",
    "dtype": None,
    "use_amp": False,
    "compile_model": False,
    "pretrained_backbone_weights": None,
    "pretrained_path": None,
    "trust_remote_code": False,
}
_NEVER_READ = ("type", "mlp_hidden_dim")  # the second is in VQ-BeT's configs up to 0.3
_MOST_LAYERS, _MOST_STEPS = 256, 10_000


def read_config(saved: Path, facts: Facts) -> Any:
    values, origin = folder.read_config(saved), saved / folder.CONFIG_FILE
    kind = PreTrainedConfig.get_choice_class(values["type"])
    fields = {field.name for field in dataclasses.fields(kind)}
    _require_known_fields([key for key in values if key not in (*fields, *_NEVER_READ)], origin, facts)
    with as_input_error(f"{origin} is not a valid config", "Correct it, or save the policy again."):
        _require_within_limits(values, origin)
        values |= _changed_defaults(values, origin, facts) | _FOR_EXPORT
        return draccus.decode(kind, {key: value for key, value in values.items() if key in fields})


def _changed_defaults(values: dict[str, Any], origin: Path, facts: Facts) -> dict[str, Any]:
    has_camera = any(feature["type"] == "VISUAL" for feature in values["input_features"].values())
    played = CHUNK_STEPS.read(facts.given)
    settled: dict[str, Any] = {}
    for field in CHANGED_DEFAULTS:
        name, defaults = field.setting.name, field.defaults
        matters = values["type"] in field.types and (has_camera or not field.needs_camera)
        if name in values or not matters:
            field.refuse_if_given(facts.given)
        elif field.setting is PLAYED and played:
            settled[name] = played
        else:
            where = (
                f"{origin.name} lacks it, and LeRobot's default changed from {' to '.join(defaults)}. See "
                f"the run's {folder.TRAIN_CONFIG_FILE}, or the release that trained it."
            )
            value = facts.settle(field.setting, where, defaults[0], defaults)
            settled[name] = None if value == () else value
    return settled


def _require_known_fields(unknown: list[str], origin: Path, facts: Facts) -> None:
    if not unknown:
        return
    where = (
        f"{origin} has fields that the installed LeRobot lacks: {', '.join(unknown)}. Install the release "
        "that wrote it, or name them here if none changes the action."
    )
    if {*unknown} - {*facts.settle(UNUSED_OPTIONS, where)}:
        raise InputError(where)


def _require_within_limits(values: dict[str, Any], origin: Path) -> None:
    """Refuse counts that no weights bear out, and that LeRobot would spend hours building."""
    for key, value in values.items():
        counts_steps = key.endswith(("timesteps", "obs_steps", "inference_steps", "horizon", "chunk_size"))
        most = _MOST_LAYERS if "layer" in key else _MOST_STEPS if counts_steps else None
        if most and value is not None and not 0 <= float(value) <= most:
            raise InputError(f"{key} is {value} in {origin}, and the limit is {most:,}. Correct it.")
