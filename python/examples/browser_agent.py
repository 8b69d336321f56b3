"""An agent that browses with Playwright, and knows nothing of agent-run."""

import json
import shutil
import sys

from openai import OpenAI
from playwright.sync_api import Error, sync_playwright

URL = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": URL}}]


def visit(browser, url: str) -> str:
    with browser.new_page() as page:
        try:
            page.goto(url)
            return page.inner_text("body")
        except Error as error:
            return error.message


client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    while True:
        answer = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        messages.append(reply := answer.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            text = visit(browser, **json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
print(reply.content)
