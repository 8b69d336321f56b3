"""An agent that runs outside, and whose one tool runs the model's code inside."""

import json
import sys
from pathlib import Path

from openai import OpenAI

from agent_run import LimitReached, Sandbox, Violation

sandbox = Sandbox(Path(__file__).with_suffix(".toml"))
CODE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "python", "parameters": CODE}}]


def python(code: str) -> str:
    try:
        result = sandbox.run(["/usr/bin/python3", "-B", "-"], input=code.encode())
    except (Violation, LimitReached) as refusal:
        # The model is told why, so that it stops trying.
        return str(refusal)
    return (result.stdout + result.stderr).decode(errors="replace")


client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
while True:
    answer = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
    messages.append(reply := answer.choices[0].message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        output = python(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
print(reply.content)
