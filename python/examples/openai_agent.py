"""An agent of the OpenAI Agents SDK that knows nothing of agent-run."""

import sys

from agents import Agent, Runner, function_tool


@function_tool
def refund(amount: int) -> str:
    """Pays a customer back."""
    print(f"paid {amount}")
    return "refunded"


agent = Agent(name="support", model="gpt-4o", tools=[refund])
for request in sys.argv[1:]:
    print(Runner.run_sync(agent, request).final_output)
