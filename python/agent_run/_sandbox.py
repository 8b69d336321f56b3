"""The options for runs, and the ways to start one."""

import asyncio
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar, cast

from . import _tool
from ._binary import Binary, StrPath
from ._record import Result
from ._run import Run

P = ParamSpec("P")
R = TypeVar("R")
Entries = StrPath | Sequence[StrPath]


class Sandbox:
    """Each argument is the command-line option of that name.

    `cwd` and `env` are agent-run's own: the policy says which variables reach the command.
    """

    def __init__(
        self,
        policy: Entries = (),
        *,
        read: Entries = (),
        write: Entries = (),
        deny: Entries = (),
        net: Entries = (),
        workspace: StrPath | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        binary: StrPath = "agent-run",
    ) -> None:
        self._binary = Binary(os.fspath(binary), cwd, env)
        given = {"policy": policy, "read": read, "write": write, "deny": deny, "net": net}
        given["workspace"] = () if workspace is None else workspace
        self._options = [
            f"--{name}={os.fspath(entry)}"
            for name, entries in given.items()
            for entry in ([entries] if isinstance(entries, str | os.PathLike) else entries)
        ]

    def start(self, command: Sequence[StrPath]) -> Run:
        """Starts `command`, with pipes for its input and output."""
        if isinstance(command, str) or not command:
            raise TypeError('a command is a list of words, such as ["sh", "-c", "make test"]')
        return Run(self._binary, self._options, [os.fspath(word) for word in command])

    def run(
        self,
        command: Sequence[StrPath],
        *,
        input: bytes | None = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        """Runs `command` to its end, as `Run.wait` describes."""
        with self.start(command) as run:
            return run.wait(input, timeout=timeout, check=check)

    async def run_async(
        self,
        command: Sequence[StrPath],
        *,
        input: bytes | None = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        """The same without blocking the event loop. To cancel it kills the run."""
        run, loop = self.start(command), asyncio.get_running_loop()
        # Threads of its own: in a shared pool, long runs could keep a kill from its turn.
        threads = ThreadPoolExecutor(2)
        try:
            wait = functools.partial(run.wait, input, timeout=timeout, check=check)
            return await loop.run_in_executor(threads, wait)
        finally:
            killed = loop.run_in_executor(threads, run.kill)
            threads.shutdown(wait=False)
            await asyncio.shield(killed)

    def tool(self, function: Callable[P, R]) -> Callable[P, R]:
        """A function like `function`, each call of which is a run. An async one stays async.

        It must be at the top of a file that the policy lets be read, as this interpreter must be.
        Its arguments and result travel as JSON.
        """
        command = _tool.command(function)

        def call(*args: P.args, **kwargs: P.kwargs) -> object:
            return _tool.answer(self.run(command, input=_tool.question(args, kwargs)))

        async def call_async(*args: P.args, **kwargs: P.kwargs) -> object:
            return _tool.answer(await self.run_async(command, input=_tool.question(args, kwargs)))

        confined = call_async if _tool.is_async(function) else call
        vars(confined)[_tool.ORIGINAL] = function
        return cast(Callable[P, R], functools.wraps(function)(confined))
