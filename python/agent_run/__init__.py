"""Runs commands and functions under agent-run. The binary makes every decision."""

from ._errors import Error, LimitReached, ToolFailed, Violation
from ._record import Event, Result
from ._run import Run
from ._sandbox import Sandbox

__all__ = ["Error", "Event", "LimitReached", "Result", "Run", "Sandbox", "ToolFailed", "Violation"]
