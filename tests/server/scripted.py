"""A server whose tiny model knows tools and reasoning, and says what a test tells it to."""

from functools import partial

import numpy as np
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.serving import strict_json
from tests.support import tiny

RESPONSES = "/v1/responses"
TEMPLATE = """\
{%- if tools %}<|turn|>system
{{ tools | tojson }}
Write <tool_call>{"name": ..., "arguments": ...}</tool_call></s>
{%- endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "In a city.", "parameters": CITY}
CLOCK = {"name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
QUESTION = {"role": "user", "content": "Oslo?"}
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo 🦉"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CALLS = [("weather", '{"city": "Oslo 🦉"}'), ("clock", "{}")]

_EVENT = TypeAdapter(ResponseStreamEvent)


def write_model(folder):
    tiny.write_llama(folder)
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    return tiny.write_tokenizer(folder, chat_template=TEMPLATE)


class Script:
    """Masks still hold: where one bars the `reply`, the model ends as soon as it may."""

    def __init__(self, model):
        self.reply, self.prompt = "", None  # the last prompt that the model read, as text
        self._pieces = [model.tokenizer.token_bytes(token) for token in range(tiny.VOCAB)]
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        for name in "astream", "submit":
            setattr(model, name, partial(getattr(model, name), processors=[self._steer]))

    def _steer(self, tokens, logits):
        text = b"".join(map(self._pieces.__getitem__, tokens))
        before, opening, said = text.rpartition(b"<|turn|>assistant\n")
        self.prompt, wanted = (before + opening).decode(), self.reply.encode()
        rest = wanted[len(said) :] if wanted.startswith(said) else b""
        scores = np.full_like(logits, -1000)
        scores[tiny.EOS] = -500
        fitting = (self._ids[rest[:n]] for n in range(16, 0, -1) if rest[:n] in self._ids)
        for rank, token in enumerate(dict.fromkeys(fitting)):  # the longest first
            scores[token] = -40 * rank
        return scores - scores.max()


def respond(site, **fields):
    """The response as data. It is asked for twice, and each event is held to the client's types."""
    fields = {"input": "Oslo?", "seed": 1} | fields
    whole = site.ask(RESPONSES, fields)
    assert whole.status == 200, whole.text
    Response.model_validate(whole.json, strict=True)
    events = events_of(site.ask(RESPONSES, fields | {"stream": True}))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{whole.json['status']}"
    assert _replayed(events) == events[-1]["response"]["output"]
    assert _lasting(events[-1]["response"]) == _lasting(whole.json)
    return whole.json


def events_of(reply):
    assert reply.headers.get_content_type() == "text/event-stream", reply.text
    *blocks, rest = reply.text.split("\n\n")
    events = [strict_json(block.partition("\ndata: ")[2]) for block in blocks]
    for number, (block, event) in enumerate(zip(blocks, events, strict=True)):
        assert block.startswith(f"event: {event['type']}\n")
        assert _EVENT.validate_python(event, strict=True).sequence_number == number
    assert not rest
    return events


def _replayed(events):
    """The output, from the deltas alone. Each event that ends something must repeat them."""
    output = []
    for event in events[2:-1]:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            assert all(item["status"] != "in_progress" for item in output)
            output.append(event["item"])
        item = output[-1]
        assert event["output_index"] == len(output) - 1
        assert event.get("item_id", item["id"]) == item["id"]
        if kind == "content_part.added":
            item["content"].append(event["part"])
        target, name = (item["content"][0], "text") if item.get("content") else (item, "arguments")
        if kind.endswith(".delta"):
            target[name] += event["delta"]
            target.get("logprobs", []).extend(event.get("logprobs", []))
        elif kind == "content_part.done":
            assert event["part"] == target
        elif kind == "output_item.done":
            item["status"] = event["item"]["status"]
            assert event["item"] == item
        elif kind.endswith(".done"):
            assert (event[name], event.get("logprobs")) == (target[name], target.get("logprobs"))
    return output


def _lasting(response):
    """Without what differs from one request to the next."""
    usage = response["usage"] | {"input_tokens_details": None}
    output = [item | {"id": None} for item in response["output"]]
    passing = dict.fromkeys(["id", "created_at", "completed_at"])
    return response | passing | {"usage": usage, "output": output}
