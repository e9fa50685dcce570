"""The keys that a config's model sections may hold. None is passed over in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from policyport.contract.errors import MissingFacts
from policyport.contract.settings import STOCK_CLASS, UNUSED_OPTIONS
from policyport.files.slips import meant_by
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.run import AS_LIVE_OBJECT, NotRebuildable, Run


@dataclass(frozen=True)
class Keys:
    """These are the keys of one section, each kind as names with spaces between."""

    followed: str = ""  # read from the config, or from the weights that it shaped
    harmless: str = ""  # known not to change the action
    refused: str = ""  # not read, so it must be off
    for_draws: str = ""  # not read, and known to change only the spread
    sections: Mapping[str, Keys] = field(default_factory=dict)
    each: Keys | None = None  # of the sections that are listed here, or that have names of the user's own
    is_open: bool = False  # it also holds the training's own keys, so only a slip is unknown
    only_here: str = ""  # if one of these is missing here, it is unknown wherever else it stands

    def unread(self, config: Config) -> Iterator[tuple[str, Config]]:
        """Find each entry that is not followed and not harmless, and give its kind."""
        if not config.parts() and ":" in str(config.value("")):  # `key:value`, with no space, is only text
            yield "unknown", config
        for key in (key for key in self.only_here.split() if key not in config):
            yield from (("unknown", stray) for stray in config.everywhere(key))
        for key, entry in (config.parts() | {name: config[name] for name in self.sections}).items():
            if key in self.sections:
                yield from self.sections[key].unread(entry)
            elif key not in f"{self.followed} {self.harmless}".split():
                yield from self._other(key, entry, config)

    def _other(self, key: str, entry: Config, section: Config) -> Iterator[tuple[str, Config]]:
        if key in self.refused.split():
            if entry.value():
                yield "refused", entry
        elif key in self.for_draws.split():
            if entry:
                yield "for_draws", entry
        elif self._is_slip(key, section):
            yield "unknown", entry
        elif self.is_open or not (entry or entry.is_blank):  # the training's own, or a fork's that is off
            return
        elif self.each and not all(map(str.isdecimal, entry.parts())):
            yield from self.each.unread(entry)
        elif not section.is_list:
            yield "unknown", entry

    def _is_slip(self, key: str, config: Config) -> bool:
        """Tell whether `key` is a misspelt key of this section, or one that is indented too little."""
        if meant_by(key, self._read, config.parts()):
            return True
        inner = (keys for name, keys in self.sections.items() if key not in config[name])
        return not key.endswith("name") and any(key in keys._read for keys in inner)  # each level has a name

    @property
    def _read(self) -> list[str]:
        return [*self.followed.split(), *self.sections]


def check_keys(run: Run, *sections: tuple[Keys, Config]) -> None:
    """Refuse an option that is not read, and ask about each that is not known."""
    unread = [found for keys, config in sections for found in keys.unread(config)]
    if refused := [entry for kind, entry in unread if kind == "refused"]:
        raise NotRebuildable(f"{refused[0]} is an option that is not read. {AS_LIVE_OBJECT}")
    if STOCK_CLASS.name in (*run.facts.given, *run.facts.open):
        return  # what the user says of a class covers its options
    unused = UNUSED_OPTIONS.read(run.options.settings) or ()
    entries = [entry for kind, entry in unread if kind == "unknown" or run.needs_std]
    if not (unknown := [entry for entry in entries if entry.path[-1] not in unused]):
        return
    names = ",".join(dict.fromkeys([*unused, *(entry.path[-1] for entry in unknown)]))
    places = dict.fromkeys(f"{'.'.join(entry.path)}{entry.line}".rstrip(",") for entry in unknown)
    where = (
        f"{run.config.origin} has options of {run.framework} that policyport does not know: "
        f"{'; '.join(places)}. Correct any that is mistyped. If none of them changes the action, say so with "
        f"--set {UNUSED_OPTIONS.name}={names}. Else export the policy as a live object."
    )
    if unused:
        raise NotRebuildable(where)
    # No value stands in, since a recording may never have reached what an option does. Reading goes on, to
    # meet the other open facts.
    with suppress(MissingFacts):
        run.facts.settle(UNUSED_OPTIONS, where)
