"""The reply formats that Umbel knows, as transformers' `response_template` would give them."""

from typing import Any

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_ONE = {"content": "json", "repeats": True, "transform": _NAMED}
_LIST = {"content": "json", "transform_each": True, "transform": _LISTED}

# Also the plain form, which Umbel asks for where it does not know the template's own.
HERMES = _ONE | {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "transform": {"type": "function", "function": "{content}"},
}
_QWEN_3_5 = _ONE | {
    "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n(?P<value>.*?)\n</parameter>"},
}
_LLAMA_3 = _ONE | {
    "open_pattern": r'^(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?'
    rf'"name":\s*"{_NAME}",\s*"parameters":',
    "close_pattern": r"\}\s*(?:<\|eot_id\|>|<\|eom_id\|>|$)",
}
_MISTRAL = _ONE | {
    "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\][a-zA-Z0-9]{{9}})?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
}
_MISTRAL_NEMO = _LIST | {"open": "[TOOL_CALLS]", "close": "</s>"}
# Granite 3.1 is asked for the first mark, and often writes the second.
_GRANITE_3 = _LIST | {"open": ["<|tool_call|>", "<tool_call>"], "close": "<|end_of_text|>"}
_GEMMA_4 = _ONE | {
    "open_pattern": rf"<\|tool_call>call:{_NAME}",
    "close": "<tool_call|>",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
}
# The template names the tool before the channel, and the model after it.
_GPT_OSS = _ONE | {
    "open_pattern": rf"(?:to=functions\.{_NAME}<\|channel\|>commentary"
    rf"|<\|channel\|>(?:commentary|analysis) to=functions\.{_NAME})"
    r" ?(?:<\|constrain\|>)?(?:json)?<\|message\|>",
    "close": "<|call|>",
}
_GPT_OSS_ANSWER = {
    "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>json)?<\|message\|>",
    "close": ["<|end|>", "<|return|>"],
}

_THINK = {"open": "<think>", "close": "</think>"}

# For each field, the first row whose signs are all in the chat template.
_FIELDS: dict[str, list[tuple[list[str], dict[str, Any]]]] = {
    "reasoning_content": [
        (["<|channel|>analysis"], {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}),
        (["<|channel>thought"], {"open": "<|channel>thought\n", "close": "<channel|>"}),
        (["[THINK]"], {"open": "[THINK]", "close": "[/THINK]"}),
        (["<think>"], _THINK),
        (["</think>"], _THINK),
    ],
    "tool_calls": [
        (["<|channel|>commentary", "functions."], _GPT_OSS),
        (["<|tool_call>call:"], _GEMMA_4),
        (["<tool_call>", "<function=", "<parameter="], _QWEN_3_5),
        (["<tool_call>", '"name"', '"arguments"'], HERMES),
        (["<|start_of_role|>", "<|tool_call|>"], _GRANITE_3),
        (["[TOOL_CALLS]", "[ARGS]"], _MISTRAL),
        (["[TOOL_CALLS]"], _MISTRAL_NEMO),
        (["<|start_header_id|>", '"parameters": '], _LLAMA_3),
    ],
    "content": [
        (["<|channel|>final"], _GPT_OSS_ANSWER),
        (["<response></response>"], {"close": ["<response>", "</response>"]}),
        ([], {}),
    ],
}
# A sign in the template, and what then stands last before a reply.
_ANCHORS = {
    "<|im_start|>": ["<|im_start|>assistant\n"],
    "<|end_header_id|>": ["<|end_header_id|>\n\n"],
    "<|end_of_role|>": ["<|end_of_role|>"],
    "[/INST]": ["[/INST]", "[/TOOL_RESULTS]"],
    "<|turn>": ["<|turn>model\n", "<tool_response|>"],
    "<|start|>": ["<|start|>assistant"],
    "<｜Assistant｜>": ["<｜Assistant｜>"],  # noqa: RUF001
    "<|assistant|>": ["<|assistant|>"],
}


def built_in_template(chat_template: str) -> dict[str, Any]:
    """It has no `tool_calls` unless the chat template writes them in a known way."""
    source = chat_template.replace('\\"', '"')
    fields: dict[str, Any] = {}
    for name, rows in _FIELDS.items():
        for signs, field in rows:
            if all(sign in source for sign in signs):
                fields.setdefault(name, field)
    anchors = [anchor for sign, each in _ANCHORS.items() if sign in source for anchor in each]
    return {"fields": fields} | ({"start_anchor": anchors} if anchors else {})
