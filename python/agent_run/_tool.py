"""Calling a function in another interpreter. Only JSON comes back, since a pickle could run code."""

import inspect
import json
import os
import sys
from collections.abc import Callable

from ._errors import ToolFailed
from ._record import Result

ORIGINAL = "_agent_run_original"

CALLER = f"""
import importlib, json, os, runpy, sys, types
module, file, name, *sys.path[:] = sys.argv[1:]
args, kwargs = json.load(sys.stdin)
# What the function prints must not be taken for its result.
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
names = runpy.run_path(file) if module == "__main__" else vars(importlib.import_module(module))
result = getattr(names[name], {ORIGINAL!r}, names[name])(*args, **kwargs)
if isinstance(result, types.CoroutineType):
    result = importlib.import_module("asyncio").run(result)
with answer:
    json.dump(result, answer)
"""

is_async = inspect.iscoroutinefunction


def command(function: Callable[..., object]) -> list[str]:
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if file is None or not getattr(function, "__qualname__", "").isidentifier():
        raise TypeError(f"{function!r} is not defined at the top of a file")
    where = [function.__module__, os.path.abspath(file), function.__qualname__]
    # Without -B, saving bytecode beside a read-only module would count as a denial.
    return [sys.executable, "-BP", "-c", CALLER, *where, *map(os.path.abspath, sys.path)]


def question(args: object, kwargs: object) -> bytes:
    return json.dumps([args, kwargs]).encode()


def answer(result: Result) -> object:
    if result.status != 0:
        raise ToolFailed(result)
    try:
        return json.loads(result.stdout)
    except (ValueError, RecursionError):
        raise ToolFailed(result) from None
