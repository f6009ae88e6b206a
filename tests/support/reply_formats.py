"""A small chat template of each kind that Umbel can read, and vocabularies for them."""

import random
from functools import cache
from typing import NamedTuple

import tokenizers

from umbel.decoding.grammars import ConstraintCompiler
from umbel.text.json_tokenizer import JsonTokenizer, spelled
from umbel.text.replies.format import ReplyFormat
from umbel.text.replies.parser import ReplyParser
from umbel.text.sandbox import compile_template

_THINK = "{% if r %}<think>\n{{ r }}\n</think>\n\n{% endif %}"
_EACH = "{% for f in calls %}"
_GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% elif x is boolean %}{{ x | tojson }}{% else %}{{ x }}{% endif %}{% endmacro %}"
)


class Family(NamedTuple):
    prompt: str
    reply: str  # a template, of the reasoning r, the content c and the calls
    ends: list[str]
    marks: list[str]
    most_calls: int = 3
    mixes: bool = True  # content and calls in one reply

    @property
    def source(self):
        return self.prompt + self.reply


FAMILIES = {
    "hermes": Family(
        "<|im_start|>assistant\n",
        _THINK + "{{ c }}" + _EACH + '\n\n<tool_call>\n{"name": "{{ f.name }}", "arguments": '
        "{{ f.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>",
        ["<|im_end|>"],
        ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "qwen3.5": Family(
        "<|im_start|>assistant\n<think>\n",
        "{{ r }}\n</think>\n\n{{ c }}" + _EACH + "\n\n<tool_call>\n<function={{ f.name }}>\n"
        "{% for k, x in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ x | tojson if x is iterable and x is not string else x }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{% endfor %}<|im_end|>",
        ["<|im_end|>"],
        ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "llama3": Family(
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "{{ c }}" + _EACH + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        "{% endfor %}<|eot_id|>",
        ["<|eot_id|>", "<|eom_id|>"],
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        most_calls=1,
        mixes=False,
    ),
    "mistral": Family(
        "[INST]Hi[/INST]",
        "{% if r %}[THINK]{{ r }}[/THINK]{% endif %}{{ c }}" + _EACH + "[TOOL_CALLS]{{ f.name }}"
        "{{ '[CALL_ID]a1B2c3D4e' if c }}[ARGS]{{ f.arguments | tojson }}{% endfor %}</s>",
        ["</s>"],
        ["[INST]", "[/INST]", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "mistral-nemo": Family(
        "[INST]Hi[/INST]",
        "{{ c }}" + _EACH + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (f | tojson)[:-1] }}"
        """, "id": "a1B2c3D4e"}{{ ']' if loop.last }}{% endfor %}</s>""",
        ["</s>"],
        ["[INST]", "[/INST]", "[TOOL_CALLS]"],
    ),
    "granite3": Family(
        "<|start_of_role|>assistant<|end_of_role|>",
        "{{ c }}{% if calls %}<|tool_call|>{{ calls | tojson }}{% endif %}<|end_of_text|>",
        ["<|end_of_text|>"],
        ["<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"],
    ),
    "gemma4": Family(
        "<|turn>model\n",
        _GEMMA_VALUE + "{% if r %}<|channel>thought\n{{ r }}\n<channel|>{% endif %}{{ c }}"
        "{% for f in calls %}<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>"
        "{% endfor %}{{ '<|tool_response>' if calls else '<turn|>' }}",
        ["<turn|>", "<|tool_response>"],
        ["<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
    "gpt-oss": Family(
        "<|start|>assistant",
        "{% if r %}<|channel|>analysis<|message|>{{ r }}<|end|><|start|>assistant{% endif %}"
        "{% if not calls %}<|channel|>final<|message|>{{ c }}<|return|>{% elif c %}"
        "<|channel|>commentary<|message|>{{ c }}<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.{{ calls[0].name }} <|constrain|>json{% else %}"
        " to=functions.{{ calls[0].name }}<|channel|>commentary json{% endif %}"
        "{% if calls %}<|message|>{{ calls[0].arguments | tojson }}<|call|>{% endif %}",
        ["<|return|>", "<|call|>"],
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
        most_calls=1,
    ),
}
# What the marks are in the vocabulary. The end tokens are always special.
VOCABULARIES = "special", "added", "text"


def _object(required=(), **properties):
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TOOLS = {
    "get": _object(),
    "get-weather": _object(
        ["city"],
        city={"type": "string"},
        days={"type": "integer", "minimum": 1, "maximum": 9},
        unit={"enum": ["C", "F", "1", None]},
        exact={"type": "boolean"},
    ),
    "maps.route": {
        **_object(
            ["stops"],
            code={"type": "string", "pattern": "^[A-Z]{2}/\\d$"},
            note={"anyOf": [{"type": "string", "minLength": 5, "maxLength": 6}, {"type": "null"}]},
            stops={"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
        ),
        "$defs": {
            "Stop": _object(
                ["at"],
                at={"type": "number"},
                name={"type": "string"},
                then={"$ref": "#/$defs/Stop"},
            )
        },
    },
}


class Model:
    """A format and a vocabulary. That has every short piece of the marks, so they can be cut."""

    def __init__(self, family, vocabulary, source=None, response_template=None):
        self.family = family
        sample = (family.source + '"}}\n{"a": [1, "é"]}, ').encode()
        short = (sample[i : i + n] for n in (2, 3, 4) for i in range(len(sample)))
        whole = {mark.encode() for mark in [*family.marks, *family.ends]}
        pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *short])
        self._ids = {
            piece: token for token, piece in enumerate(p for p in pieces if p not in whole)
        }
        names = {spelled(piece): token for piece, token in self._ids.items()}
        self.inner = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
        self.inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.inner.decoder = tokenizers.decoders.ByteLevel()
        self.inner.add_special_tokens(family.ends + family.marks * (vocabulary == "special"))
        self.inner.add_tokens(family.marks * (vocabulary == "added"))
        self.tokenizer = JsonTokenizer(self.inner)
        self.form = ReplyFormat(self.tokenizer, source or family.source, response_template)
        self.ends = [self.inner.token_to_id(end) for end in family.ends]
        self.prompt = self.tokenizer.encode(family.prompt)
        self.compiler = ConstraintCompiler(self.tokenizer, self.tokenizer.size)

    def written(self, reasoning="", content="", calls=()):
        calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return _compiled(self.family.reply)({"r": reasoning, "c": content, "calls": calls})

    def cut(self, text, seed=0):
        """Marks that are tokens stay whole, and the rest is cut at random."""
        generator, tokens, run = random.Random(seed), [], b""
        for token in [*self.tokenizer.encode(text), None]:
            if token is not None and token < 256:
                run += bytes([token])
                continue
            while run:
                sizes = [n for n in (1, 2, 3, 4) if run[:n] in self._ids]
                size = generator.choice(sizes)
                tokens.append(self._ids[run[:size]])
                run = run[size:]
            tokens += [] if token is None else [token]
        return tokens

    def parser(self, tools=TOOLS, prefill="", **options):
        return ReplyParser(self.form, self.prompt + self.cut(prefill), tools, **options)

    def parsed(self, tokens, parser=None):
        parser = parser or self.parser()
        end = tokens[-1] if tokens and tokens[-1] in self.ends else None
        parser.push(*(tokens if end is None else tokens[:-1]))
        parser.finish(end)
        return parser


_compiled = cache(compile_template)


@cache
def model(name, vocabulary="special"):
    return Model(FAMILIES[name], vocabulary)
