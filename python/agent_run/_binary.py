"""Calls of the `agent-run` binary."""

import os
import shutil
import subprocess
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE

from ._errors import Error

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Binary:
    path: str
    cwd: StrPath | None
    env: Mapping[str, str] | None

    def spawn(self, words: Sequence[str], stdin: int = DEVNULL) -> subprocess.Popen[bytes]:
        # Looked for only now: a confined function's file makes its Sandbox again, inside the run.
        found = shutil.which(self.path)
        if found is None:
            raise Error(f"cannot find the program {self.path}; install it, or set `binary`")
        line = [os.path.abspath(found), *words]
        return subprocess.Popen(
            line, stdin=stdin, stdout=PIPE, stderr=PIPE, cwd=self.cwd, env=self.env
        )

    def lines(self, *words: str) -> Generator[bytes, None, None]:
        """The JSON lines of a subcommand, as they come."""
        with self.spawn([*words, "--json"]) as process:
            assert process.stdout and process.stderr
            try:
                yield from process.stdout
            except BaseException:
                process.kill()
                raise
            complaint = process.stderr.read()
        if process.returncode != 0:
            raise failure(complaint, process.returncode)


def failure(stderr: bytes, status: int) -> Error:
    return Error(stderr.decode(errors="replace").strip() or f"agent-run ended with status {status}")
