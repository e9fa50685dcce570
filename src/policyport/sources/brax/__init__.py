"""Brax and MuJoCo Playground: an Orbax folder, or a pickle from `save_params`."""

from pathlib import Path

from policyport.contract.settings import ACTIVATION, STD_TYPE, UNUSED_OPTIONS, Setting, flag, one_of, text
from policyport.files import orbax
from policyport.files.reading import head
from policyport.sources.rebuilding.source import RebuiltSource

ALGORITHM = Setting("algorithm", "ppo", one_of("ppo", "sac"), "the algorithm that trained it")
NORMALIZE = Setting("normalize_observations", "false", flag, "whether training used the saved statistics")
OBSERVATION_KEY = Setting("policy_obs_key", "state", text, "the key of the observation that the policy reads")
MEAN_CLIP = Setting(
    "mean_clip_scale", "2", float, "the limit to which the mean is softly clipped, or 0 for none"
)
_SIGNS = (b"acme.running_statistics", b"summed_variance")  # of its normaliser, which is saved first


class Brax(RebuiltSource):
    name, framework = "a Brax policy", "Brax"
    settings = (ACTIVATION, ALGORITHM, MEAN_CLIP, NORMALIZE, OBSERVATION_KEY, STD_TYPE, UNUSED_OPTIONS)
    checkpoints = ("[0-9]*", "checkpoints/[0-9]*")
    configs = ("ppo_network_config.json", "sac_network_config.json", "config.json")
    config_signs = ("network_factory_kwargs",)

    def is_checkpoint(self, path: Path) -> bool:
        file = path / orbax.METADATA if path.is_dir() else path
        start = head(file, 2**16) if file.is_file() else b""
        return (path.is_dir() or start.startswith(b"\x80")) and any(sign in start for sign in _SIGNS)

    def rank(self, checkpoint: Path) -> tuple[bool, int]:
        return False, int(checkpoint.name) if checkpoint.name.isdecimal() else -1  # or half written
