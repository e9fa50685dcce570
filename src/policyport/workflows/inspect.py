"""Saying what a bundle or a checkpoint holds."""

from typing import Any

from policyport.bundle.reading import is_bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.settings import Settings
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import quiet
from policyport.sources.user_code import names_code


def inspect(path: PathLike, *, settings: Settings | None = None) -> dict[str, Any]:
    """Say what a bundle or a checkpoint holds, with none of its code run.

    Args:
        path: A bundle, a checkpoint, or the YAML file of a controller.
        settings: Facts that a controller's file lacks, as `export` takes them.

    Returns:
        For a bundle, the contents of its policy.json. For a checkpoint, a few facts as text, with its `kind`.

    Raises:
        InputError: The file is missing, damaged or of no known kind.
    """
    if (file := as_path(path)).suffix.lower() in (".yaml", ".yml") and file.is_file():
        from policyport.robots.formats.reading import describe_controller

        return describe_controller(file, settings or {})
    if settings:
        raise InputError("inspect takes --set only for the YAML file of a controller. Leave it out.")
    if is_bundle(path):
        with open_bundle(path) as bundle:
            bundle.check()
            return bundle.manifest.to_json()
    if names_code(str(path)):
        raise InputError(f"{path} is code, and inspect reads files. Export it, then inspect the bundle.")
    from policyport.sources.registry import describe_checkpoint

    with quiet():
        return describe_checkpoint(path)
