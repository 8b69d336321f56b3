"""A LangGraph agent that knows nothing of agent-run."""

import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def refund(amount: int) -> str:
    """Pays a customer back."""
    print(f"paid {amount}")
    return "refunded"


def think(state):
    return {"messages": [model.invoke(state["messages"])]}


model = ChatOpenAI(model="gpt-4o").bind_tools([refund])
graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([refund]))
graph.add_edge(START, "think").add_conditional_edges("think", tools_condition)
agent = graph.add_edge("tools", "think").compile()
for request in sys.argv[1:]:
    print(agent.invoke({"messages": [("user", request)]})["messages"][-1].text)
