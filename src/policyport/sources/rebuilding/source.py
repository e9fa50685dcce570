"""What sources of weights and a config share: finding a run's files, and the order of the work."""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.contract.settings import AGENT
from policyport.extras import require
from policyport.files.reading import check_file
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.run import NotRebuildable, Run, run_folder

if TYPE_CHECKING:
    from policyport.sources.rebuilding.saved import SavedPolicy


class RebuiltSource(Source):
    """This source reads a framework's checkpoints without it, and traces its live objects as they are.

    What needs PyTorch lies in two modules of the source's package, which are imported only for use.
    `checkpoint` has `read(run) -> SavedPolicy` and `rebuild(run, saved) -> Actor`. `live` has
    `take(thing, run, saved) -> Actor`, for a private copy of `thing` with any `saved` weights in it.
    """

    takes = ("weights", "config")
    framework: str
    checkpoints: tuple[str, ...]  # patterns within a run folder
    configs: tuple[str, ...]  # near the checkpoint: the framework's own place, and then other usual ones
    config_sections: tuple[str, ...] = ()  # where its config may stand within a larger one, such as Hydra's
    config_signs: tuple[str, ...]  # sections of which its config has at least one

    def is_checkpoint(self, path: Path) -> bool:
        raise NotImplementedError

    def is_live(self, thing: Any) -> bool:
        return False

    def read(self, run: Run) -> SavedPolicy:
        return self._module("checkpoint").read(run)

    def rank(self, checkpoint: Path) -> tuple[bool, int]:
        """Say whether a checkpoint is its run's best, and how late it is."""
        return "best" in checkpoint.name, int((re.findall(r"\d+", checkpoint.stem) or [0])[-1])

    def match(self, thing: Any) -> bool:
        return self._checkpoint_at(thing) is not None if isinstance(thing, Path) else self.is_live(thing)

    def describe(self, path: Path) -> dict[str, str]:
        run = self.open(path, Options())
        saved = self.read(run)
        return {
            "checkpoint": str(run.checkpoint),
            "config": run.config.origin or "none found",
            "normaliser": "in the checkpoint" if saved.statistics else "none",
            **{name: str(tuple(tensor.shape)) for name, tensor in saved.acting().items()},
        }

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("torch", "torch")
        from policyport.sources.rebuilding.describing import describe_live, describe_rebuilt

        if not isinstance(thing, Path):
            options.refuse(["config"], f"does not apply to a live object of {self.framework}. Leave it out.")
            saved = self.read(self.open(options.weights, options)) if options.weights else None
            run = Run(self.framework, Path(type(thing).__name__), Config(), options)
            return describe_live(self._module("live").take(thing, run, saved), run, saved)
        options.refuse(["weights"], f"does not apply to a checkpoint of {self.framework}. Leave it out.")
        run = self.open(thing, options)
        try:
            return describe_rebuilt(run, self.read(run), self._module("checkpoint").rebuild)
        except NotRebuildable:
            if AGENT.name not in options.facts.open:  # another agent's model may be readable
                options.facts.open.clear()  # no answer could help, so nothing is asked
            raise

    def open(self, path: Path, options: Options) -> Run:
        """Find the checkpoint that `path` is or holds, and its config."""
        require("torch", "torch")
        path = path if path.name not in ("", "..") else path.resolve()
        if (checkpoint := self._checkpoint_at(path)) is None:
            raise InputError(f"{path} is no checkpoint of {self.framework}. Pass one that it saved.")
        run = Run(self.framework, checkpoint, self._config(checkpoint, options.config), options)
        if checkpoint != path:
            why = "best" if self.rank(checkpoint)[0] else "latest"
            text = f"Took {checkpoint.relative_to(path).as_posix()}, the run's {why} checkpoint."
            run.findings.append(note("checkpoint-chosen", text))
        if run.config.origin:
            run.findings.append(note("config-read", f"Read the config {Path(run.config.origin).name}."))
        return run

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{type(self).__module__}.{name}")

    def _checkpoint_at(self, path: Path) -> Path | None:
        if self.is_checkpoint(path):
            return path
        if not path.is_dir():
            return None
        found = [entry for pattern in self.checkpoints for entry in path.glob(pattern)]
        # By name alone, so that a damaged file is reported, and no earlier one is taken in its place.
        chosen = max(sorted(found), key=self.rank, default=None)
        if chosen and chosen.is_file():
            check_file(chosen)
        return chosen if chosen and self.is_checkpoint(chosen) else None

    def _config(self, checkpoint: Path, given: Path | None) -> Config:
        folders = (checkpoint, checkpoint.parent, run_folder(checkpoint), run_folder(checkpoint.resolve()))
        nearby = [(folder / name, name == self.configs[0]) for name in self.configs for folder in folders]
        for path, must_fit in [(given, True)] if given else [x for x in nearby if x[0].is_file()]:
            whole = Config.read(path)
            for config in (whole, *map(whole.__getitem__, self.config_sections)):
                if config.first(*self.config_signs).parts():
                    return config
            if must_fit:
                raise InputError(
                    f"{path} is no config of {self.framework}, which saved {checkpoint.name}. It may be "
                    "another run's. Pass this run's with --config FILE."
                )
        return Config()
