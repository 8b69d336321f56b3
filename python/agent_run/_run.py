"""One run, from its launch to its result."""

import json
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Self

from ._binary import Binary, failure
from ._errors import Error, LimitReached, Violation
from ._record import Event, Result


class Run:
    """A command under a policy. Leaving a `with` block ends it."""

    def __init__(self, binary: Binary, options: Sequence[str], command: Sequence[str]) -> None:
        self._binary = binary
        # Its output is the command's, so the run is found in the record by a name of its own.
        self.name = f"python-{uuid.uuid4().hex}"
        words = [*options, "--quiet", f"--name={self.name}", "--", *command]
        self.process = binary.spawn(words, stdin=subprocess.PIPE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.kill()

    def pause(self) -> None:
        self._order("pause")

    def resume(self) -> None:
        self._order("resume")

    def kill(self) -> None:
        """Ends every process of the run, unless it has ended."""
        if self.process.poll() is None:
            try:
                self._order("kill")
            except Error:
                # It is ending or not answering, and no run outlives its supervisor.
                self.process.kill()

    def events(self, *, follow: bool = False) -> Iterator[Event]:
        """What has been recorded; with `follow`, also what comes until the run ends."""
        self._await_launch()
        with closing(self._binary.lines("log", self.name, *["--follow"] * follow)) as lines:
            yield from map(Event.parse, lines)

    def wait(
        self, input: bytes | None = None, *, timeout: float | None = None, check: bool = True
    ) -> Result:
        """Sends `input`, and collects the output until the run ends.

        Past `timeout` it kills the run and raises `TimeoutError`. With `check`, it raises
        `LimitReached`, or `Violation` if the command failed and something was denied.
        """
        try:
            stdout, stderr = self.process.communicate(input, timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            self.process.communicate()
            raise TimeoutError(f"the run was killed after {timeout} s") from None
        # The command can exit with any status, so only the record tells whose failure it was.
        status, entry = self.process.returncode, self._entry()
        if entry is None or entry["outcome"] in (None, "failed"):
            raise failure(stderr, status)
        denials = map(Event.parse, self._binary.lines("log", entry["id"], "--verdict=deny"))
        enforced = tuple(denial for denial in denials if denial.enforced)
        result = Result(entry["id"], status, entry["outcome"], stdout, stderr, enforced)
        if check and result.outcome == "limit":
            raise LimitReached(result)
        if check and status != 0 and enforced:
            raise Violation(result)
        return result

    def _entry(self) -> dict[str, Any] | None:
        try:
            found = list(self._binary.lines("log", "--runs", f"--name={self.name}"))
        except Error:
            # Before the first run there is no record.
            return None
        return json.loads(found[0]) if found else None

    def _await_launch(self) -> None:
        while self.process.poll() is None and self._entry() is None:
            time.sleep(0.02)

    def _order(self, order: str) -> None:
        self._await_launch()
        list(self._binary.lines(order, self.name))
