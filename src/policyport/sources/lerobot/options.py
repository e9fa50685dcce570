"""The facts of a LeRobot policy that its files may lack."""

from dataclasses import dataclass
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.settings import CHUNK_STEPS, YES_OR_NO, Setting, Settings, count, flag, lengths, text


@dataclass(frozen=True)
class ChangedDefault:
    """A field of the config whose default differs between releases, so that its absence says nothing."""

    setting: Setting[Any]  # named like the field
    defaults: tuple[str, ...]  # the oldest first: only older releases wrote a config without the field
    types: tuple[str, ...] = ("diffusion",)
    needs_camera: bool = False  # to matter

    def refuse_if_given(self, settings: Settings) -> None:
        """Call this where the field is known. The weights were trained with that value and no other."""
        if (name := self.setting.name) in settings:
            fix = f"Set {CHUNK_STEPS.name} instead." if self.setting is PLAYED else "Leave it out."
            raise InputError(f"--set {name} is only for a config that needs that field and lacks it. {fix}")


def _size_or_none(value: Any) -> tuple[int, ...]:
    if text(value).lower() in ("none", "null"):
        return ()
    height, width = lengths(value)
    return height, width


PLAYED = Setting("n_action_steps", "8", count, "how many actions of a diffusion policy's chunk are played")
CHANGED_DEFAULTS = (
    ChangedDefault(
        Setting("horizon", "16", count, "how many actions a diffusion policy denoises"), ("16", "64")
    ),
    ChangedDefault(PLAYED, ("8", "32")),
    ChangedDefault(
        Setting(
            "crop_shape", "84,84", _size_or_none, "the height and width that images are cropped to, or none"
        ),
        ("84,84", "none"),
        needs_camera=True,
    ),
    ChangedDefault(
        Setting(
            "use_group_norm", "true", flag, "whether the cameras' ResNet has group norms for batch norms"
        ),
        YES_OR_NO,
        ("diffusion", "vqbet"),
        needs_camera=True,
    ),
    ChangedDefault(
        Setting(
            "use_separate_rgb_encoder_per_camera", "false", flag, "whether each camera has its own ResNet"
        ),
        YES_OR_NO[::-1],
        needs_camera=True,
    ),
)
ITERATIONS = Setting("num_inference_steps", "10", count, "how many iterations a diffusion policy denoises in")
IMAGENET_STATISTICS = Setting(
    "use_imagenet_stats", "true", flag, "whether training normalised images by ImageNet's statistics"
)
