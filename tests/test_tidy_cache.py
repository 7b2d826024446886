"""The cache of `./dev lint` skips a file only while nothing that clang-tidy reads has changed."""

import shutil
import subprocess
import sys

import pytest
from library import BUILD, ROOT

PLUGIN = BUILD / "lib" / "libtidy-plugin.so"
FILES = {
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.25)\nproject(tiny CXX)\n"
    "set(CMAKE_EXPORT_COMPILE_COMMANDS ON)\nadd_library(tiny OBJECT main.cpp)\n",
    ".clang-tidy": "Checks: -*,modernize-use-nullptr\n"
    "WarningsAsErrors: '*'\nHeaderFilterRegex: '.*'\n",
    "main.cpp": '#include "outer.h"\nbool flag = 1;\n#ifdef BAD\nint *bad = 0;\n#endif\n',
    "outer.h": '#include "inner.h"\n',
    "inner.h": "int *inner = nullptr;\n",
}


@pytest.fixture
def lint(tmp_path):
    """Builds and lints a tiny project, and returns what became of its one source."""
    if not (PLUGIN.exists() and shutil.which("clang-tidy-22")):
        pytest.skip("needs clang-tidy and its plugin, which ./dev lint builds")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    build = tmp_path / "build"
    (build / "lib").mkdir(parents=True)
    (build / "lib" / PLUGIN.name).symlink_to(PLUGIN)
    configure = ["cmake", "-GNinja", "-DCMAKE_CXX_COMPILER=clang++-22", "-S", tmp_path, "-B", build]
    subprocess.run(configure, check=True)

    def run(builds=True):
        if builds:
            subprocess.run(["cmake", "--build", build], check=True)
        script = ROOT / "tools" / "tidy" / "check_changed.py"
        command = [sys.executable, script, build, tmp_path / "main.cpp"]
        result = subprocess.run(command, capture_output=True, text=True)
        counts = result.stdout.splitlines()[-1].split(", ")
        (outcome,) = (x.removeprefix("1 ") for x in counts if x.startswith("1 "))
        assert (result.returncode != 0) == (outcome == "failed")
        return outcome

    return run


def test_each_input_is_part_of_the_key_and_no_failure_is_kept(lint, tmp_path):
    assert [lint(), lint()] == ["passed", "unchanged"]
    for name, old, new in [
        ("main.cpp", "#ifdef", "#ifndef"),
        ("inner.h", "nullptr", "0"),
        (".clang-tidy", "use-nullptr", "use-bool-literals"),
        ("CMakeLists.txt", "add_library", "add_compile_definitions(BAD)\nadd_library"),
    ]:
        (tmp_path / name).write_text(FILES[name].replace(old, new))
        assert [lint(), lint()] == ["failed", "failed"], name
        (tmp_path / name).write_text(FILES[name])
        assert lint() == "unchanged", name


def test_a_file_that_was_never_compiled_is_always_checked(lint):
    assert [lint(builds=False), lint(builds=False)] == ["passed", "passed"]
