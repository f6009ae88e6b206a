"""A whole tool loop with today's clients, on their defaults: question, call, result, answer.

    .venv/bin/pip install fastapi prometheus-client uvicorn
    .venv/bin/pip install openai langchain langchain-openai 'pydantic-ai-slim[openai]'
    umbel serve -m HuggingFaceTB/SmolLM2-1.7B-Instruct
    python examples/agent_clients.py http://127.0.0.1:8000/v1

It fails if a client does. The clients sample, so a small model may answer with no call: each gets
three tries.
"""

import json
import os
import sys
from functools import partial

import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

os.environ |= {
    "OPENAI_BASE_URL": sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1",
    "OPENAI_API_KEY": os.environ.get("UMBEL_API_KEY") or "unused",
    "LANGSMITH_TRACING_V2": "false",
}

QUESTION = "What is the weather in Oslo?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
asked = []


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return f"It is 17 degrees and foggy in {city}."


def with_chat_completions(stream):
    api, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": QUESTION}]
    request = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}]}
    while True:
        if stream:
            with api.stream(messages=messages, **request) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = api.create(messages=messages, **request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(json.loads(call.function.arguments)["city"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_responses(stream):
    api, items = openai.OpenAI().responses, [{"role": "user", "content": QUESTION}]
    request = {"model": "any", "tools": [{"type": "function", **FUNCTION}]}
    while True:
        if stream:
            with api.stream(input=items, **request) as events:
                response = events.get_final_response()
        else:
            response = api.create(input=items, **request)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = get_weather(json.loads(call.arguments)["city"])
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def with_langchain(stream, **settings):
    model = ChatOpenAI(model="any", streaming=stream, **settings)
    return create_agent(model, [get_weather]).invoke({"messages": QUESTION})["messages"][-1].text


def with_pydantic_ai(stream, model):
    async def ignore(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(model, tools=[get_weather])
    return agent.run_sync(QUESTION, event_stream_handler=ignore if stream else None).output


CLIENTS = {
    "openai, chat": with_chat_completions,
    "openai, responses": with_responses,
    "LangChain, chat": with_langchain,
    "LangChain, responses": partial(with_langchain, use_responses_api=True),
    "pydantic-ai, chat": partial(with_pydantic_ai, model="openai-chat:any"),
    "pydantic-ai, responses": partial(with_pydantic_ai, model="openai:any"),
}

for name, loop in CLIENTS.items():
    for stream in False, True:
        asked.clear()
        for attempt in 1, 2, 3:
            answer = loop(stream)
            if asked:
                print(f"{name}{', streamed' * stream}, try {attempt}: {asked} -> {answer!r}")
                break
        else:
            sys.exit(f"{name}: the model never called the tool. It said {answer!r}.")
