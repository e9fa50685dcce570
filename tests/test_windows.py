"""What differs on Windows: as text on any system, and for real in a Windows Python under Wine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import policyport
from policyport.runtime.c.compiler import find_compiler
from policyport.shell import command_line, split_command
from tests.support import STORED_BUNDLE

ODD_WORDS = [r"C:\My runs\it's", "R&D (1)", "a^b|c", "ends in\\", 'say "hi"', "%OS%", "tflite,c", ""]


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")


def test_a_command_keeps_its_backslashes(on_windows):
    words = split_command(r'"C:\Program Files\LLVM\clang.exe" -IC:\O' + "'" + r'Neil\#1 -L"D:\my libs"')
    assert words == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\O'Neil\#1", r"-LD:\my libs"]


def test_printed_commands_have_the_quotes_of_cmd(on_windows):
    assert (
        command_line("run", r"--in=C:\models", r"C:\R&D", "a b\\") == r'run --in=C:\models "C:\R&D" "a b\\"'
    )


def test_the_advice_fits_the_system(on_windows, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(policyport.InputError, match=r"\[wasm\].*MinGW") as refusal:
        find_compiler()
    assert "apt" not in str(refusal.value)


def test_the_printed_command_adds_a_target(tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "R&D's runs")
    with pytest.raises(policyport.InputError) as refusal:
        policyport.load(bundle, "c")
    words = split_command(str(refusal.value).partition("Add it with: ")[2])
    assert words == ["policyport", "export", str(bundle), "-o", str(bundle), "--to", "c"]


@pytest.fixture
def wine_python(tmp_path):
    """Runs the python.exe in POLICYPORT_WINDOWS_PYTHON, which has our dependencies."""
    python = os.environ.get("POLICYPORT_WINDOWS_PYTHON")
    if not python or not shutil.which("wine"):
        pytest.skip("needs wine, and a python.exe in POLICYPORT_WINDOWS_PYTHON")
    paths = {"PYTHONPATH": f"Z:{Path(policyport.__file__).parents[1]}", "POLICYPORT_CACHE": f"Z:{tmp_path}"}

    def run(*arguments, **variables):
        command, env = ["wine", python, *arguments], os.environ | paths | variables
        result = subprocess.run(command, cwd=tmp_path, env=env, input="", capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.slow
def test_cmd_takes_a_printed_command(wine_python, tmp_path):
    (tmp_path / "show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    script = (
        "import os, sys; from policyport.shell import command_line; "
        f"os.system(command_line(sys.executable, 'show.py', *{ODD_WORDS!r}))"
    )
    assert json.loads(wine_python("-c", script)) == ODD_WORDS


@pytest.mark.slow
def test_c_is_built_with_the_compiler_in_cc_and_loaded(wine_python, tmp_path):
    gcc = wine_python("-c", "import shutil; print(shutil.which('gcc') or '')").strip()
    if not gcc:
        pytest.skip("needs a gcc.exe on WINEPATH")
    shutil.copytree(STORED_BUNDLE, tmp_path / "stored")
    wine_python("-m", "policyport", "export", r"stored\policy.onnx", "-o", "my bundle", "--to", "c")
    report = json.loads(wine_python("-m", "policyport", "verify", "my bundle", "--json", CC=f'"{gcc}" -O1'))
    assert report["passed"] and "c" in {check["target"] for check in report["checks"]}
    assert [file.suffix for file in (tmp_path / "c").iterdir()] == [".dll"] * 2  # one for each command
    assert not [file for file in (tmp_path / "my bundle").glob("*.json") if b"\r" in file.read_bytes()]
