"""What the record says of a run."""

import json
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Event:
    """One line of `agent-run log --json`."""

    seq: int
    time: datetime
    run: str
    pid: int | None
    program: str | None
    action: str
    target: str
    verdict: Literal["allow", "deny", "ask"]
    enforced: bool
    rule: str
    reason: str
    fix: str | None
    count: int
    detail: dict[str, Any]

    @classmethod
    def parse(cls, line: bytes) -> Self:
        found = json.loads(line)
        found["time"] = datetime.fromisoformat(found["time"])
        found["detail"] = found.get("detail") or {}
        return cls(**{field.name: found.get(field.name) for field in fields(cls)})

    def __str__(self) -> str:
        return f"{self.action} {self.target} ({self.rule}: {self.reason})"


@dataclass(frozen=True)
class Result:
    """A run that has ended."""

    id: str
    status: int
    outcome: Literal["exited", "killed", "limit"]
    stdout: bytes
    stderr: bytes
    denials: tuple[Event, ...]
    """Those that were enforced, and so none that audit mode let through."""
