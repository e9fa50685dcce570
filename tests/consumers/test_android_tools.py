"""The Android module's C back end through Android's own class library, ProGuard and dx."""

import pytest

from policyport import package
from tests.conftest import release_folder
from tests.packaging.android import build_library, must, run

pytestmark = [pytest.mark.consumers, pytest.mark.xdist_group("android tools")]

APP = """public final class App {
    public static void main(String[] arguments) {
        System.out.println(app.walker.SelfTest.run(new app.walker.NativeBackend()) + " steps");
    }
}"""
# javac needs this for a lambda. Android's build tools supply it, so android.jar lacks it.
LAMBDAS = """package java.lang.invoke;
public class LambdaMetafactory {
    public static CallSite metafactory(
            MethodHandles.Lookup l, String s, MethodType a, MethodType b, MethodHandle h, MethodType c) {
        return null;
    }
}
class CallSite {} class MethodType {} class MethodHandle {} class MethodHandles { class Lookup {} }"""


def shrunk_app(bundle, folder, with_rules=True):
    """Compile an app against API 23 in place of the JDK's library, and shrink it with the module's rules."""
    android = release_folder("android") / "usr/share/java/com.android.android-23.jar"
    module = package(bundle, "android", folder / "module", backend="jni", java_package="app.walker").folder
    build_library(module, folder / "native")
    (folder / "App.java").write_text(APP)
    (folder / "LambdaMetafactory.java").write_text(LAMBDAS)
    javac = ("javac", "-source", 8, "-target", 8, "-bootclasspath", f"{android}:{folder / 'lambdas'}")
    must(*javac, "-d", folder / "lambdas", folder / "LambdaMetafactory.java")
    must(*javac, "-d", folder / "classes", folder / "App.java", *module.glob("src/main/**/*.java"))
    must(
        *("proguard", "-injars", folder / "classes", "-injars", module / "src/main/resources"),
        *("-outjars", folder / "app.jar", "-libraryjars", android, "-target", "1.7"),
        *("-dontwarn", "java.lang.invoke.**"),  # that target turns each lambda into a class
        *("-keep", "class App { public static void main(...); }"),
        *([f"@{module / 'consumer-rules.pro'}"] if with_rules else []),
    )
    return run("java", f"-Djava.library.path={folder / 'native'}", "-cp", folder / "app.jar", "App")


@pytest.mark.parametrize("name", ["lstm", "sampling", "q-learning"])
def test_a_shrunk_app_passes_its_self_test_and_dexes(name, bundles, tmp_path):
    result = shrunk_app(bundles(name), tmp_path)
    assert result.returncode == 0 and int(result.stdout.split()[0]) >= 100, result.stderr
    dx = release_folder("android") / "usr/share/java/com.android.dx.jar"
    output = f"--output={tmp_path / 'classes.dex'}"
    must(
        "java",
        "-cp",
        dx,
        "com.android.dx.command.Main",
        "--dex",
        "--min-sdk-version=21",
        output,
        tmp_path / "app.jar",
    )
    assert b"Lapp/walker/NativeBackend;" in (tmp_path / "classes.dex").read_bytes()


def test_the_modules_rules_are_needed(bundles, tmp_path):
    result = shrunk_app(bundles("lstm"), tmp_path, with_rules=False)
    assert result.returncode == 1 and "walker/NativeBackend" in result.stderr
