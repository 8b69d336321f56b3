// Adds what the sandbox has denied, and why, to the result of each tool.
import { spawnSync } from "node:child_process";

function newDenials() {
  const input = JSON.stringify({ hook_event_name: "tool.execute.after" });
  const { stdout } = spawnSync("/dev/.agent-run/agent-run", ["why", "--hook"], { input, encoding: "utf8" });
  return stdout ? `\n\n${JSON.parse(stdout).hookSpecificOutput.additionalContext}` : "";
}

const byFailedCall = new Map();

export const AgentRun = async () => ({
  "tool.execute.after": async (_call, result) => {
    result.output += newDenials();
  },
  // A tool that fails skips that hook. This one sees the whole conversation before each request.
  "experimental.chat.messages.transform": async (_input, { messages }) => {
    for (const { id, type, state } of messages.flatMap((message) => message.parts)) {
      if (type !== "tool" || state.status !== "error") continue;
      if (!byFailedCall.has(id)) byFailedCall.set(id, newDenials());
      if (!state.error.endsWith(byFailedCall.get(id))) state.error += byFailedCall.get(id);
    }
  },
});
