"""An Android library module: typed Java classes over LiteRT, or over the C target through JNI."""

from pathlib import Path

from policyport.bundle.reading import Bundle, command_to_add
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.training import TRAIN_FOLDER, WEIGHTS_FILE, training_of
from policyport.packaging.android import java
from policyport.packaging.android.clamping import clamped_spaces
from policyport.packaging.android.module import BACKENDS, Module, file_for, recorded_steps
from policyport.packaging.android.tensors import policy_structs, trainer_structs
from policyport.packaging.base import Package, PackageOptions, write_file
from policyport.packaging.folder import whole_folder


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    backends, findings = _choose_backends(bundle, options.backend)
    package = java.check_package(options.java_package or java.default_package(options.name))
    recordings = {name: recorded_steps(bundle, BACKENDS[name].target) for name in backends}
    source = bundle.manifest.source
    parts = {
        **policy_structs(bundle.manifest, clamped_spaces(bundle)),
        "title": java.comment(f"A {source.framework} {source.algorithm} policy"),
        "steps": {name: steps for name, (steps, _) in recordings.items()},
        "backends": {name: BACKENDS[name] for name in backends},
        "training": bundle.manifest.training,
        "may_give_no_action": bundle.manifest.may_give_no_action,
    }
    with whole_folder(out) as folder:
        module = Module(bundle, folder, package)
        for name in ("Policy", "Backend", "Struct", "Tensor", "SelfTest"):
            module.write_class(name, **parts)
        for name, (_, recording) in recordings.items():
            file = file_for(bundle.manifest, BACKENDS[name].target)
            write_file(folder / "src/main/resources" / module.package_path / file, recording)
        if module.training_programs:
            _add_trainer(module)
        for backend in backends:
            BACKENDS[backend].add(module)
        for path in ("src/main/AndroidManifest.xml", "consumer-rules.pro", "README.md", "build.gradle.kts"):
            module.write(path, **parts)
        module.write_class("PolicyTest", "androidTest", **parts)
    usage = f"Back ends: {', '.join(backends)}. README.md there shows how an app uses {package}.Policy."
    return Package(options.name, out, [*findings, note("usage", usage)])


def _add_trainer(module: Module) -> None:
    bundle = module.bundle
    bundle.check(TRAIN_FOLDER)
    training = training_of(bundle.manifest)
    module.write_class("Trainer", training=training, **trainer_structs(bundle.manifest, training))
    module.copy(WEIGHTS_FILE, f"resources/{module.package_path}")


def _choose_backends(bundle: Bundle, wanted: str | None) -> tuple[list[str], list[Finding]]:
    """Choose the back ends to include, with a note on any that was left out."""
    targets, findings = bundle.manifest.targets, []
    if wanted and wanted not in BACKENDS:
        raise InputError(f"Unknown back end {wanted!r}. Choose from: {', '.join(BACKENDS)}.")
    chosen = [wanted] if wanted else [name for name, backend in BACKENDS.items() if backend.target in targets]
    if not chosen:
        raise InputError(
            f"Android needs the target tflite or c, and {bundle.folder} holds {', '.join(targets)}. "
            f"Add them with: {command_to_add('tflite,c', bundle.folder)}"
        )
    for name in chosen:
        bundle.require_target(BACKENDS[name].target)
    if "litert" in chosen and (rows := targets["tflite"].batch) != 1:
        problem = f"policy.tflite takes {rows} rows at once, and the Java class gives one."
        if chosen == ["litert"]:
            raise InputError(f"{problem} Export it again with --batch 1.")
        chosen.remove("litert")
        findings.append(note("backend-left-out", f"LiteRT was left out: {problem}"))
    return chosen, findings
