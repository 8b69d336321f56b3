"""The client against the real binary. `installed::python` runs this in a throwaway workspace."""

import asyncio
import subprocess
import sys
import time
import unittest
from pathlib import Path

from agent_run import Error, LimitReached, Sandbox, ToolFailed, Violation

sandbox = Sandbox(read=[sys.prefix, sys.base_prefix])


def under(rules: str) -> Sandbox:
    Path("rules.toml").write_text(f"version = 1\n{rules}")
    return Sandbox(Path("rules.toml"))


def live_runs() -> bytes:
    return subprocess.check_output(["agent-run", "ps", "--json"])


def show(path: str) -> str:
    print("this is not the result")
    return Path(path).read_text()


async def halve(number: int) -> float:
    return 2 / number


class Client(unittest.TestCase):
    def test_input_output_and_status_are_the_commands(self) -> None:
        result = sandbox.run(["sh", "-c", "cat; echo oh >&2; exit 125"], input=b"\xff\0")
        self.assertEqual((result.stdout, result.stderr, result.status), (b"\xff\0", b"oh\n", 125))

    def test_a_denial_is_a_violation_if_the_command_fails(self) -> None:
        with self.assertRaisesRegex(Violation, r"read .*/\.env \(builtin/") as caught:
            sandbox.run(["cat", ".env"])
        self.assertEqual(caught.exception.denials[0].fix, 'files.deny = ["!.env"]')
        self.assertEqual(len(sandbox.run(["sh", "-c", "cat .env; true"]).denials), 1)
        self.assertEqual(sandbox.run(["cat", ".env"], check=False).status, 1)

    def test_what_audit_mode_lets_through_is_no_violation(self) -> None:
        self.assertEqual(under("mode = 'audit'").run(["sh", "-c", "cat .env; exit 3"]).denials, ())

    def test_bad_input_names_its_cause(self) -> None:
        with self.assertRaisesRegex(Error, "rules.toml:2.*fils"):
            under("fils = 1").run(["true"])
        with self.assertRaisesRegex(Error, "cannot find the program absent"):
            Sandbox(binary="absent").run(["true"])
        with self.assertRaisesRegex(TypeError, "list of words"):
            sandbox.run("ls -l")
        with self.assertRaisesRegex(TypeError, "top of a file"):
            sandbox.tool(lambda: 1)

    def test_a_limit_or_a_timeout_ends_the_run(self) -> None:
        with self.assertRaisesRegex(LimitReached, "limits.time"):
            under("limits.time = '1s'").run(["sleep", "60"])
        with self.assertRaises(TimeoutError):
            sandbox.run(["sleep", "60"], timeout=0.01)
        self.assertEqual(live_runs(), b"")

    def test_a_run_is_followed_paused_resumed_and_killed(self) -> None:
        ticks = Path("ticks")
        with sandbox.start(["sh", "-c", "while :; do echo >>ticks; sleep 0.02; done"]) as run:
            next(event for event in run.events(follow=True) if "/sleep" in event.target)
            run.pause()
            size = ticks.stat().st_size
            time.sleep(0.3)
            self.assertEqual(ticks.stat().st_size, size)
            run.resume()
            while ticks.stat().st_size == size:
                time.sleep(0.02)
            run.kill()
            self.assertEqual(run.wait().outcome, "killed")
            self.assertLess({"pause", "resume", "kill"}, {event.action for event in run.events()})

    def test_an_order_waits_for_the_launch(self) -> None:
        with sandbox.start(["sleep", "60"]) as run:
            run.pause()
        self.assertEqual(live_runs(), b"")

    def test_async_runs_overlap_and_a_cancelled_one_is_killed(self) -> None:
        async def main() -> None:
            waiting = sandbox.run_async(["sh", "-c", "until [ -e go ]; do sleep 0.02; done"])
            await asyncio.gather(waiting, sandbox.run_async(["touch", "go"]))
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(sandbox.run_async(["sleep", "60"]), 0.2)
            self.assertEqual(await sandbox.tool(halve)(4), 0.5)
            with self.assertRaisesRegex(ToolFailed, "ZeroDivisionError"):
                await sandbox.tool(halve)(0)

        asyncio.run(main())
        self.assertEqual(live_runs(), b"")

    def test_a_function_is_confined(self) -> None:
        Path("note").write_text("hello")
        self.assertEqual(sandbox.tool(show)(path="note"), "hello")
        with self.assertRaisesRegex(Violation, r"\.env"):
            sandbox.tool(show)(".env")


if __name__ == "__main__":
    unittest.main()
