// Adds what the sandbox has denied, and why, to the result of each tool.
import { spawnSync } from "node:child_process";

export const AgentRun = async () => ({
  "tool.execute.after": async (_call, result) => {
    const input = JSON.stringify({ hook_event_name: "tool.execute.after" });
    const { stdout } = spawnSync("/dev/.agent-run/agent-run", ["why", "--hook"], { input, encoding: "utf8" });
    if (stdout) result.output += `\n\n${JSON.parse(stdout).hookSpecificOutput.additionalContext}`;
  },
});
