"""torch.export: a .pt2 file, or a live ExportedProgram."""

from pathlib import Path
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS
from policyport.environments.classes import comes_from, kinds
from policyport.extras import require
from policyport.files.reading import zip_members
from policyport.frontends.initial_memory import INITIAL_MEMORY
from policyport.sources.base import LoadedPolicy, Options, Source


class ExportedProgram(Source):
    name = "a torch.export program"
    takes = ("example", "example_state")
    settings = (*FOR_BARE_NETWORKS, INITIAL_MEMORY)

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            members = {name.rpartition("/")[2] for name in zip_members(thing)}
            return not members.isdisjoint(("archive_format", "serialized_exported_program.json"))
        return comes_from(thing, "torch") and "ExportedProgram" in kinds(thing)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("torch", "torch")
        from policyport.sources.exported_program.policy import describe_program

        return describe_program(thing, options)
