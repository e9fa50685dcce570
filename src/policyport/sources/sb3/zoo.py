"""What the RL Zoo's config.yml says about a checkpoint's environment, which the zip does not record."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from policyport.sources.sniff import head

_CONFIG = "config.yml"
_MOST_BYTES = 2**16


@dataclass(frozen=True)
class ZooRun:
    frames: int = 1  # in its VecFrameStack
    wrappers: tuple[str, ...] = ()
    normalizes: bool = False


def zoo_folders(folder: Path) -> list[Path]:
    """The Zoo keeps a run's settings in a folder named after the environment, also for best_model.zip."""
    found = (path.parent for name in (_CONFIG, "args.yml") for path in folder.glob(f"*/{name}"))
    return [place for place in dict.fromkeys(found) if not any(place.glob("*.zip"))]


def read_zoo_run(checkpoint: Path) -> ZooRun:
    """The file is YAML that names Python classes, so it is searched as text and never loaded."""
    config = _config_of(checkpoint)
    text = head(config, _MOST_BYTES).decode(errors="replace") if config else ""
    parts = re.split(r"^[- ] - - (\w+)\s", text, flags=re.MULTILINE)
    settings = {name: value.strip("- \r\n") for name, value in zip(parts[1::2], parts[2::2], strict=True)}
    frames = re.fullmatch(r"[1-9]\d{0,3}", settings.get("frame_stack", ""))
    wrappers = " ".join(settings.get(name, "") for name in ("env_wrapper", "vec_env_wrapper"))
    normalize = settings.get("normalize", "").lower()
    return ZooRun(
        int(frames[0]) if frames else 1,
        tuple(re.findall(r"\w\.([A-Z]\w*)", wrappers)),
        normalize == "true" or bool(re.search(r"norm_obs\W+true", normalize)),
    )


def _config_of(checkpoint: Path) -> Path | None:
    """On the Hugging Face Hub it lies beside the zip, where it counts only for a zip that is alone."""
    folder, runs = checkpoint.parent, zoo_folders(checkpoint.parent)
    places = [folder / checkpoint.name.removesuffix(".zip")]
    places += runs * (checkpoint.stem == "best_model" and len(runs) == 1)
    places += [folder] * (len(list(folder.glob("*.zip"))) == 1)
    return next((place / _CONFIG for place in places if (place / _CONFIG).is_file()), None)
