"""TorchRL: a TensorDictModule, live or pickled, with the transforms of its environment."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from policyport.contract.settings import ACTION
from policyport.environments.classes import kinds
from policyport.extras import require
from policyport.files.reading import open_archive, zip_members
from policyport.sources import torch_file
from policyport.sources.base import LoadedPolicy, Options, Source


class TorchRL(Source):
    name = "a TorchRL module"
    takes = ("example", "weights")
    settings = (ACTION,)

    def match(self, thing: Any) -> bool:
        return (
            bool(_pickled_class(thing))
            if isinstance(thing, Path)
            else "TensorDictModuleBase" in kinds(getattr(thing, "_orig_mod", thing))
        )

    def describe(self, path: Path) -> dict[str, str]:
        return {"holds": f"a whole pickled {_pickled_class(path)}, which needs --trust"}

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("torchrl", "torchrl")
        from policyport.sources.torchrl.policy import describe_policy

        return describe_policy(
            torch_file.load(thing, options.trust) if isinstance(thing, Path) else thing, options
        )


def _pickled_class(path: Path) -> str:
    """Read the name that a pickle starts with. A class of the user's own is known once it is unpickled."""
    members = [name for name in zip_members(path) if name.endswith("/data.pkl")] if path.is_file() else []
    with suppress(Exception), open_archive(path) as archive, archive.open(members[0]) as file:
        if found := re.match(
            rb"\x80.c(?:torchrl\.modules\.tensordict_module|tensordict\.nn)\S*\n(\w+)", file.read(200)
        ):
            return found[1].decode()
    return ""
