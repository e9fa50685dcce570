"""Tianshou 0.5, 1 and 2: a live Policy or Algorithm, with or without a file of weights."""

from typing import Any

from policyport.contract.settings import ADD_ACTION_START, AGENT, Setting, flag
from policyport.environments.classes import comes_from, kinds
from policyport.sources.base import LoadedPolicy, Options, Source

INFO_STAYS_EMPTY = Setting(
    "info_stays_empty", "true", flag, "whether the environment never gives what the network looks for in info"
)


class Tianshou(Source):
    name = "a Tianshou policy"
    takes = ("example", "weights")
    settings = (AGENT, ADD_ACTION_START, INFO_STAYS_EMPTY)

    def match(self, thing: Any) -> bool:
        # Tianshou's bare networks are left to the source for modules.
        return comes_from(thing, "tianshou") and bool(kinds(thing) & {"BasePolicy", "Policy", "Algorithm"})

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        from policyport.sources.tianshou.agent import load_agent
        from policyport.sources.tianshou.policy import describe_agent

        return describe_agent(load_agent(thing, options), options)
