"""TorchScript: a file from torch.jit.save, or a live scripted or traced module."""

from pathlib import Path
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS
from policyport.environments.classes import comes_from
from policyport.extras import require
from policyport.files.reading import zip_members
from policyport.frontends.initial_memory import INITIAL_MEMORY
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.torchscript.archive import facts


class TorchScript(Source):
    name = "a TorchScript module"
    takes = ("example", "example_state")
    settings = (*FOR_BARE_NETWORKS, INITIAL_MEMORY)

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return any(name.partition("/")[2] == "constants.pkl" for name in zip_members(thing))
        return comes_from(thing, "torch") and hasattr(type(thing), "save_to_buffer")

    def describe(self, path: Path) -> dict[str, str]:
        return facts(path)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("torch", "torch")
        from policyport.sources.torchscript.policy import describe_script

        return describe_script(thing, options)

    def only_shape(self, path: Path) -> tuple[int, ...] | None:
        """Find the shape of the observation, if the file's first layer admits only one."""
        require("torch", "torch")
        from policyport.sources.torchscript.policy import only_shape

        return only_shape(path)
