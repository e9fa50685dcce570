"""Building an Android module's JNI back end with this machine's CMake, compiler and JDK."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

WARNINGS = "-Wall -Wextra -Werror"


def run(*command, **keywords):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **keywords)


def must(*command, **keywords):
    result = run(*command, **keywords)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def build_library(module, folder, *options):
    javac = shutil.which("javac") or pytest.skip("javac is not installed")
    env = {"JAVA_HOME": str(Path(javac).resolve().parents[1]), **os.environ}
    must(
        "cmake", "-S", module / "src/main/cpp", "-B", folder, f"-DCMAKE_C_FLAGS={WARNINGS}", *options, env=env
    )
    must("cmake", "--build", folder)
    (library,) = folder.glob("lib*")
    return library


@dataclass
class Built:
    module: Path
    folder: Path

    @classmethod
    def of(cls, module, folder):
        build_library(module, folder)
        sources = [path for path in module.glob("src/main/**/*.java") if path.name != "LiteRtBackend.java"]
        strict = ("-Xlint:all,-options", "-Xdoclint:all,-missing", "-Werror", "-encoding", "ascii")
        must("javac", "-J-XX:TieredStopAtLevel=1", "--release", "8", *strict, "-d", folder, *sources)
        return cls(module, folder)

    @property
    def package(self):
        return ".".join(next(self.folder.rglob("Policy.class")).parent.relative_to(self.folder).parts)

    def java(self, main, *arguments, before=(), **keywords):
        path = os.pathsep.join(map(str, (*before, self.folder, self.module / "src/main/resources")))
        options = (
            "-Xcheck:jni",
            "-Dfile.encoding=UTF-8",
            "-Dstdout.encoding=UTF-8",
            "-XX:TieredStopAtLevel=1",
        )
        return run(
            "java", *options, f"-Djava.library.path={self.folder}", "-cp", path, main, *arguments, **keywords
        )

    def call(self, driver, name, calls):
        """The result of each (method, arguments...) on one instance of the class `name`, or its exception."""

        def word(array):
            return ",".join(map(json.dumps, np.ravel(array).astype(float).tolist()))

        script = "".join(" ".join([method, *map(word, arrays)]) + "\n" for method, *arrays in calls)
        result = self.java("Replay", f"{self.package}.{name}", before=[driver], input=script)
        assert result.returncode == 0 and not result.stderr, result.stderr
        return [line if line.startswith("!") else json.loads(line) for line in result.stdout.splitlines()]
