"""An Android library module: a typed Java class over LiteRT, or over the C target through JNI."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from policyport._version import __version__
from policyport.deploy.packaging.android import java
from policyport.deploy.packaging.android.policy_class import policy_parts
from policyport.deploy.packaging.android.self_test import recorded_steps
from policyport.deploy.packaging.android.templates import render
from policyport.deploy.packaging.base import Package, PackageOptions, copy_file, write_file
from policyport.deploy.packaging.folder import whole_folder
from policyport.spec.bundle import TARGET_PATHS, Bundle
from policyport.spec.errors import InputError
from policyport.targets.c.text import check_prefix

_CLASSES = ("Policy", "Backend", "Struct", "Tensor", "SelfTest")


class _Module(NamedTuple):
    bundle: Bundle
    folder: Path
    package: str
    parts: dict[str, str]

    @property
    def package_path(self) -> str:
        return self.package.replace(".", "/")

    def write(self, path: str, **more: object) -> None:
        """Fill in the template that is named like the last part of `path`."""
        shared = {"package": self.package, "package_path": self.package_path, "version": __version__}
        write_file(self.folder / path, render(Path(path).name, **shared, **self.parts, **more))

    def write_class(self, name: str, source_set: str = "main", **more: object) -> None:
        self.write(f"src/{source_set}/java/{self.package_path}/{name}.java", **more)


def _add_jni(module: _Module) -> None:
    prefix = check_prefix(module.bundle.manifest.targets["c"].settings.get("prefix", ""))
    library = module.package.replace(".", "_")
    for name in ("policy.c", "policy.h"):
        copy_file(module.bundle, f"{TARGET_PATHS['c']}/{name}", module.folder / "src/main/cpp" / name)
    module.write("src/main/cpp/policy_jni.c", prefix=prefix, PREFIX=prefix.upper())
    module.write("src/main/cpp/CMakeLists.txt", library=library)
    module.write_class("NativeBackend", library=library)


def _add_litert(module: _Module) -> None:
    name = TARGET_PATHS["tflite"]
    copy_file(module.bundle, name, module.folder / "src/main/assets" / module.package_path / name)
    module.write_class("LiteRtBackend")


class _Backend(NamedTuple):
    target: str
    add: Callable[[_Module], None]
    expression: str  # that makes one in Java


_BACKENDS = {
    "jni": _Backend("c", _add_jni, "new NativeBackend()"),
    "litert": _Backend("tflite", _add_litert, "new LiteRtBackend(context)"),
}


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    backends, notes = _choose_backends(bundle, options.backend)
    package = java.check_package(options.java_package or java.default_package(options.name))
    steps, recording = recorded_steps(bundle)
    parts = policy_parts(bundle.manifest) | {
        "steps": str(steps),
        "backend": _BACKENDS[backends[0]].expression,
    }
    with whole_folder(out) as folder:
        module = _Module(bundle, folder, package, parts)
        for name in _CLASSES:
            module.write_class(name)
        for backend in backends:
            _BACKENDS[backend].add(module)
        write_file(folder / "src/main/resources" / module.package_path / "self_test.bin", recording)
        _add_build_files(module, backends)
    notes.append(f"Back ends: {', '.join(backends)}. README.md there shows how an app uses {package}.Policy.")
    return Package(options.name, out, notes)


def _add_build_files(module: _Module, backends: list[str]) -> None:
    module.write("src/main/AndroidManifest.xml")
    module.write("consumer-rules.pro")
    module.write("README.md")
    module.write("build.gradle.kts", backends="".join(render(f"{name}.gradle.part") for name in backends))
    tests = (
        render("test.java.part", name=name, steps=module.parts["steps"], backend=_BACKENDS[name].expression)
        for name in backends
    )
    module.write_class("PolicyTest", "androidTest", tests="".join(tests))


def _choose_backends(bundle: Bundle, wanted: str | None) -> tuple[list[str], list[str]]:
    """The back ends to include, and a note on any that was left out."""
    targets, notes = bundle.manifest.targets, []
    if wanted and wanted not in _BACKENDS:
        raise InputError(f"Unknown back end {wanted!r}. Choose from: {', '.join(_BACKENDS)}.")
    chosen = (
        [wanted] if wanted else [name for name, backend in _BACKENDS.items() if backend.target in targets]
    )
    if not chosen:
        raise InputError(
            f"Android needs the target tflite or c, and {bundle.folder} holds {', '.join(targets)}. "
            f"Add them with: policyport export {bundle.folder} -o {bundle.folder} --to tflite,c"
        )
    for name in chosen:
        bundle.require_target(_BACKENDS[name].target)
    if "litert" in chosen and (rows := targets["tflite"].batch) != 1:
        problem = f"policy.tflite takes {rows} rows at once, and the Java class gives one."
        if chosen == ["litert"]:
            raise InputError(f"{problem} Export it again with --batch 1.")
        chosen.remove("litert")
        notes.append(f"LiteRT was left out: {problem}")
    return chosen, notes
