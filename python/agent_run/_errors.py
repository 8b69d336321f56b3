"""How a run can go wrong."""

from ._record import Result


class Error(Exception):
    """agent-run could not do what was asked. The other errors derive from this one."""


class Unsuccessful(Error):
    def __init__(self, result: Result) -> None:
        # As its one argument, so that the error can be pickled.
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        said = self.result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"run {self.result.id} ended with status {self.result.status}: {said}"


class Violation(Unsuccessful):
    """The policy denied something."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.denials = result.denials

    def __str__(self) -> str:
        more = f"; and {len(self.denials) - 3} more" if self.denials[3:] else ""
        return f"the policy denied {'; '.join(map(str, self.denials[:3]))}{more}"


class LimitReached(Unsuccessful):
    """A limit on time, memory or processes ended the run."""


class ToolFailed(Unsuccessful):
    """A confined function gave no result."""
