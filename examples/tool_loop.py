"""An agent's loop: ask, run the tools that the model calls, and give it the results.

Usage: python examples/tool_loop.py [MODEL]
"""

import json
import sys
from typing import Any, Literal

import umbel

QUESTION = "What is the weather in Oslo?"
MOST_TURNS = 4


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> dict[str, Any]:
    """Get the current weather in a city.

    Args:
        city: The city's name, in English.
    """
    return {"city": city, "sky": "snow", "temperature": -7 if unit == "celsius" else 19}


def main(source: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    tools = {tool.__name__: tool for tool in [get_weather]}
    messages: list[dict[str, Any]] = [{"role": "user", "content": QUESTION}]
    with umbel.load(source) as lm:
        for turn in range(MOST_TURNS):
            choice = "auto" if turn else "required"  # a small model would rather guess
            out = lm.generate(messages, tools=list(tools.values()), tool_choice=choice)
            reply = out.completions[0]
            print(f"{out.cached_tokens} of {len(out.prompt_tokens)} prompt tokens were cached.")
            if not reply.tool_calls:
                print(f"Answer: {reply.content}")
                break
            messages.append(reply.message)
            for call in reply.tool_calls:
                result = json.dumps(tools[call.name](**call.arguments))
                print(f"Called {call.name} with {call.arguments}: {result}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main(*sys.argv[1:])
