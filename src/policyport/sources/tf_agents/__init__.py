"""TF-Agents: the folder that a PolicySaver wrote."""

from pathlib import Path
from typing import Any

from policyport.runtime.silence import native_silence
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.tensorflow import files


class TfAgents(Source):
    name = "a TF-Agents policy"

    def match(self, thing: Any) -> bool:
        saved = files.read_saved_model(thing)
        return saved is not None and {"action", "get_initial_state"} <= set(saved.signatures)

    def describe(self, path: Path) -> dict[str, str]:
        return files.facts(files.read_saved_model(path), self.name, ["action"])

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        with native_silence():
            from policyport.sources.tf_agents.policy import describe_agent

            return describe_agent(files.read_saved_model(thing), options)
