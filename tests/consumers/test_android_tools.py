"""The Android module's two back ends through Android's own class library, ProGuard and dx."""

import os
import shutil

import pytest

import policyport
from tests.conftest import release_folder
from tests.packaging.android import (
    Built,
    assert_learns_like_pytorch,
    assert_replays_its_trace,
    build_driver,
    build_library,
    must,
)

pytestmark = [pytest.mark.consumers, pytest.mark.xdist_group("android tools")]

APP = """package app.walker;
public final class App {
    public static void main(String[] arguments) {
        System.out.println(SelfTest.run(new BACKEND) + " steps");
    }
}"""
# The methods of android.jar only throw. On a JVM, these read the assets from the class path.
STAND_INS = {
    "Context.java": """package android.content;
public class Context {
    public android.content.res.AssetManager getAssets() { return new android.content.res.AssetManager(); }
}""",
    "AssetManager.java": """package android.content.res;
public class AssetManager {
    public java.io.InputStream open(String name) { return ClassLoader.getSystemResourceAsStream(name); }
}""",
}
CONSTRUCTORS = {"jni": "NativeBackend()", "litert": "LiteRtBackend(new android.content.Context())"}
# javac needs this for a lambda. Android's build tools supply it, so android.jar lacks it.
LAMBDAS = """package java.lang.invoke;
public class LambdaMetafactory {
    public static CallSite metafactory(
            MethodHandles.Lookup l, String s, MethodType a, MethodType b, MethodHandle h, MethodType c) {
        return null;
    }
}
class CallSite {} class MethodType {} class MethodHandle {} class MethodHandles { class Lookup {} }"""


@pytest.fixture(autouse=True)
def _java_that_can_load_litert(monkeypatch):
    monkeypatch.setenv("PATH", str(release_folder("debian") / "bin"), prepend=os.pathsep)


def compile_java(out, texts, *arguments):
    out.mkdir(exist_ok=True)
    for name, text in texts.items():
        (out / name).write_text(text)
    must("javac", "-source", 8, "-target", 8, "-d", out, *arguments, *(out / name for name in texts))
    return out


def add_litert(folder):
    """Put LiteRT's classes and library into `folder`, with what else an app gets from Android."""
    shutil.copytree(release_folder("debian") / "litert-java", folder)
    compile_java(folder, STAND_INS)


def compiled(bundle, folder, backend):
    """Compile the module against API 23 in place of the JDK's library, and then an app that uses it."""
    android = release_folder("debian") / "android/usr/share/java/com.android.android-23.jar"
    built = Built(folder / "module", folder / "libraries", CONSTRUCTORS[backend].partition("(")[0])
    if backend == "litert":
        add_litert(built.folder)
        bundle = shutil.copytree(bundle, folder / "bundle")
        if not (bundle / "policy.tflite").exists():
            policyport.export(bundle, bundle, to=["tflite"])
    policyport.package(bundle, "android", built.module, backend=backend, java_package="app.walker")
    if backend == "litert":
        shutil.copytree(built.module / "src/main/assets", built.folder, dirs_exist_ok=True)
    else:
        build_library(built.module, built.folder)
    lambdas = compile_java(folder / "lambdas", {"LambdaMetafactory.java": LAMBDAS}, "-bootclasspath", android)
    sources = built.module.glob("src/main/**/*.java")
    compile_java(
        folder / "classes", {}, "-bootclasspath", f"{android}:{lambdas}", "-cp", built.folder, *sources
    )
    app = {"App.java": APP.replace("BACKEND", CONSTRUCTORS[backend])}
    compile_java(folder / "classes", app, "-cp", f"{folder / 'classes'}:{built.folder}")
    return built, android


def shrunk_app(bundle, folder, backend, with_rules=True):
    built, android = compiled(bundle, folder, backend)
    must(
        *(
            "proguard",
            "-injars",
            f"{folder / 'classes'}(**.class)",
            "-injars",
            built.module / "src/main/resources",
        ),
        *(
            "-outjars",
            folder / "app.jar",
            "-libraryjars",
            f"{built.folder}(**.class)",
            "-libraryjars",
            android,
        ),
        *("-target", "1.7", "-dontwarn", "java.lang.invoke.**"),  # that target turns each lambda into a class
        *("-keep", "class app.walker.App { public static void main(...); }"),
        *(f"@{rules}" for rules in built.module.glob("consumer-rules.pro") if with_rules),
    )
    return built.java("app.walker.App", before=[folder / "app.jar"])


@pytest.mark.parametrize("backend", CONSTRUCTORS)
@pytest.mark.parametrize("name", ["lstm", "sampling", "q-learning", "int8"])
def test_a_shrunk_app_passes_its_self_test_and_dexes(name, backend, bundles, tmp_path):
    result = shrunk_app(bundles(name), tmp_path, backend)
    assert result.returncode == 0 and int(result.stdout.split()[0]) >= 100, result.stderr
    dx = ("java", "-cp", release_folder("debian") / "android/usr/share/java/com.android.dx.jar")
    options = ("--dex", "--min-sdk-version=21", f"--output={tmp_path / 'classes.dex'}")
    must(*dx, "com.android.dx.command.Main", *options, tmp_path / "app.jar")
    needed = b"Lapp/walker/NativeBackend;" if backend == "jni" else b"runSignature"
    assert needed in (tmp_path / "classes.dex").read_bytes()


def test_the_modules_rules_are_needed(bundles, tmp_path):
    result = shrunk_app(bundles("lstm"), tmp_path, "jni", with_rules=False)
    assert result.returncode == 1 and "walker/NativeBackend" in result.stderr


@pytest.mark.parametrize(
    ("name", "check"),
    [
        *((name, assert_replays_its_trace) for name in ("lstm", "masked", "chunks")),
        *((name, assert_learns_like_pytorch) for name in ("q-learning", "masked")),
    ],
)
def test_litert_acts_and_learns_like_the_original(name, check, bundles, tmp_path):
    built, _ = compiled(bundles(name), tmp_path, "litert")
    shutil.copytree(tmp_path / "classes", built.folder, dirs_exist_ok=True)
    check(bundles(name), built, build_driver(tmp_path / "driver"))
