"""A tiny model whose template knows tools and thinking, and a way to put words in its mouth."""

from tests.support import tiny

# Calls as Hermes writes them. With enable_thinking, the template opens the thinking itself.
TEMPLATE = (
    "{% if tools %}<|turn|>system\n{% for t in tools %}{{ t.function.name }} {% endfor %}</s>"
    "{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>{% endfor %}'
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking %}<think>"
    "{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]


def _tool(name, **properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"name": name, "parameters": {"type": "object", "properties": properties, **closed}}


# Their calls are so few that even a random model finishes one.
TOOLS = [_tool("light", on={"type": "boolean"}), _tool("walk", to={"enum": ["Oslo", "猫"]})]


def write_model(folder):
    tiny.write_tokenizer(tiny.write_llama(folder), chat_template=TEMPLATE)
    tiny.edit_json(folder / "config.json", max_position_embeddings=1000)
    return folder


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def saying(lm, text, messages=QUESTION, **options):
    """Options under which the model writes `text` and ends, as far as masks let it."""
    framing = {k: v for k, v in options.items() if k in ("tools", "reasoning_effort")}
    start, script = len(lm.encode(messages, **framing)), text.encode()
    pieces = {lm.tokenizer.token_bytes(t): t for t in range(len(tiny.SPECIALS), lm.vocab_size)}

    def steer(tokens, logits):
        said = b"".join(map(lm.tokenizer.token_bytes, tokens[start:]))
        rest = script[len(said) :] if script.startswith(said) else b""
        logits[tiny.EOS] += 40
        for length in range(1, min(len(rest), 12) + 1):
            if rest[:length] in pieces:
                logits[pieces[rest[:length]]] += 80 + 20 * length
        return logits

    return {"processors": steer, "max_tokens": 300, **options}
