"""Conversations with tools, and templates over the tiny tokenizers."""

from functools import cache

from tokenizers import AddedToken, Tokenizer

from tests.support import tiny
from umbel.text.chat import ChatTemplate
from umbel.text.json_tokenizer import JsonTokenizer

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def call(name, arguments, id):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **rest):
    properties = {"city": {"type": "string", "description": "Where"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return {"type": "function", "function": {"name": name, **rest, "parameters": parameters}}


TOOLS = [tool("weather", description="The sky")]
LOOP = [
    said("user", "Rain?"),
    said(
        "assistant",
        None,
        reasoning_content="I should look.",
        tool_calls=[call("weather", '{"city": "Lyon"}', "abcdef123")],
    ),
    said("tool", "Sunny", tool_call_id="abcdef123"),
]
# As clients send it: null fields, two kinds of instruction, and results out of order.
BUSY_TOOLS = [*TOOLS, tool("clock"), tool("unused")]
BUSY = [
    said("system", "Rule1"),
    said("developer", "Rule2"),
    said("user", "Hello"),
    said("assistant", "Welcome", tool_calls=None, function_call=None, reasoning_content=None),
    said("user", "Rain?"),
    said(
        "assistant",
        "Looking",
        reasoning_content="Hm",
        tool_calls=[
            call("weather", '{"city": "Lyon"}', "c1"),
            call("clock", {"city": "Oslo"}, "c2"),
        ],
    ),
    said("tool", "Noon", tool_call_id="c2"),
    said("tool", "Sunny", tool_call_id="c1"),
]
BUSY_WORDS = ("unused", "Rule1", "Rule2", "Welcome", "Rain?", "Lyon", "Oslo", "Noon", "Sunny")


@cache
def tokenizer(kind=tiny.byte_level_tokenizer, added=()):
    inner = Tokenizer.from_str(kind())
    inner.add_tokens([AddedToken(text, normalized=False) for text in added])
    return JsonTokenizer(inner)


def template(source, vocabulary=None):
    return ChatTemplate(source, vocabulary or tokenizer(), NAMED)


def text_of(template, messages, **options):
    return tokenizer().decode(template.encode(template.render(messages, **options)))
