"""Runs clang-tidy on those sources that have not yet passed it with their present inputs.

usage: check_changed.py BUILD SOURCE...

The headers of a source come from ninja's dependency log, so build before running this.
"""

import functools
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-22"


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "missing"


def read_dependency_log(build: Path) -> dict[str, list[str]]:
    """By object file: its source and all the headers that it included, system headers too."""
    log = {}
    # Each record is the line "OBJECT: #deps N, deps mtime T (VALID)", and then an indented list.
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        title, _, paths = record.partition("\n")
        if title.endswith("(VALID)"):
            log[title.partition(": #deps")[0]] = [x.strip() for x in paths.splitlines()]
    return log


class Checker:
    def __init__(self, build: Path) -> None:
        self.start_time = time.time()
        self.build = build
        self.plugin = build / "lib" / "libtidy-plugin.so"
        self.version = output_of(TIDY, "--version")
        self.tools = [Path(shutil.which(TIDY) or TIDY), self.plugin, Path(__file__)]
        self.dependencies = read_dependency_log(build)
        # clang-tidy checks a source once for each command that compiles it.
        self.commands: dict[Path, list[str]] = {}
        for entry in json.loads((build / "compile_commands.json").read_text()):
            self.commands.setdefault(Path(entry["file"]).resolve(), []).append(entry["command"])

    def inputs_of(self, source: Path) -> list[Path] | None:
        """Every file that can change the findings in a source, or None if they are not known."""
        if source not in self.commands:
            return None
        inputs = [*self.tools, *(folder / ".clang-tidy" for folder in source.parents)]
        for command in self.commands[source]:
            words = shlex.split(command)
            object_file = words[words.index("-o") + 1]
            if object_file not in self.dependencies:
                return None
            inputs += [self.build / path for path in self.dependencies[object_file]]
        return inputs

    def key_of(self, source: Path, inputs: list[Path]) -> str:
        parts = [self.version, self.commands[source], [(str(x), digest_of(x)) for x in inputs]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def check(self, source: Path) -> str:
        """Returns "unchanged", "passed" or "failed"."""
        inputs = self.inputs_of(source)
        key = self.key_of(source, inputs) if inputs else None
        # A source has one record, which holds the key of its last success.
        record = self.build / "tidy" / hashlib.sha256(bytes(source)).hexdigest()
        if record.exists() and record.read_text() == key:
            return "unchanged"
        flags = ["--quiet", f"--load={self.plugin}", "--checks=recurc-skip-system-headers"]
        if subprocess.run([TIDY, "-p", self.build, *flags, source]).returncode != 0:
            return "failed"
        # If an input was edited meanwhile, what passed may not be what the key describes.
        if key and inputs and not any(map(self.was_edited, inputs)):
            record.parent.mkdir(exist_ok=True)
            record.write_text(key)
        return "passed"

    def was_edited(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime > self.start_time


def main() -> int:
    build, *sources = (Path(x).resolve() for x in sys.argv[1:])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(Checker(build).check, sources))
    print(", ".join(f"{results.count(x)} {x}" for x in ("unchanged", "passed", "failed")))
    return 1 if "failed" in results else 0


if __name__ == "__main__":
    sys.exit(main())
