"""Which options each method takes, and which go together. The rest are refused by name."""

import reprlib
from collections.abc import Iterator

from umbel.errors import OptionError
from umbel.options import CONSTRAINTS, FILTERS, FOR_THE_TEMPLATE, Options
from umbel.schemas import check_keywords
from umbel.tools import read_choice

_PROMPT = {"adapter", "bos_token_id", "parse_special", *FOR_THE_TEMPLATE}
_CONTEXT = {"context_length", "overflow", "context_stride"}
_REPORTS = {"top_logprobs", "prompt_logprobs", "use_cache", "speculate"}
_BEAMS = {"width", "length_penalty", "early_stopping", "groups", "diversity"}
_DECODING = set(Options.model_fields) - _BEAMS - {"end", "stride"}

TAKES = {
    "generate": _DECODING,
    "beam_search": _DECODING | _BEAMS,
    "score": _PROMPT | _CONTEXT | _REPORTS | {"end", "eos_token_id"},
    "perplexity": {"adapter", "parse_special", "context_length", "stride"},
    "prefill": _PROMPT,
}


def check_options(method: str, options: Options) -> None:
    """What can be told without the model."""
    for name in sorted(options.model_fields_set - TAKES[method]):
        if name in options.in_use:
            takers = " or ".join(other for other, names in TAKES.items() if name in names)
            raise OptionError(f"{method} has no use for {name}, which is for {takers}.")
    for problem in _conflicts(method, options):
        raise OptionError(problem)


def check_schemas(options: Options) -> None:
    if options.json_schema is not None:
        check_keywords("json_schema", options.json_schema)
    for function in (tool["function"] for tool in options.callable_tools):
        name = f"the schema of {function['name']} in tools"
        check_keywords(name, function["parameters"], strict=function.get("strict", False))


def check_against_model(
    options: Options, vocab_size: int, context_length: int, *, any_length: bool
) -> None:
    """`options` have the model's own defaults."""
    if "context_stride" in options.in_use and not options.slides:
        raise OptionError(
            'context_stride is for a sliding context. Set context_length, or overflow="slide".'
        )
    context = options.context_length or context_length
    bad_ids = (max(word) for word in options.bad_words if isinstance(word, list))
    for name, value, limit, what in (
        ("top_logprobs", options.top_logprobs, vocab_size, "the vocabulary's size"),
        ("logit_bias", max(options.logit_bias, default=0), vocab_size - 1, "the last token id"),
        ("bad_words", max(bad_ids, default=0), vocab_size - 1, "the last token id"),
        ("eos_token_id", max(options.eos_token_id or [0]), vocab_size - 1, "the last token id"),
        ("bos_token_id", options.bos_token_id or 0, vocab_size - 1, "the last token id"),
        ("context_length", context, 2**24 if any_length else context_length, "the model's context"),
        ("context_stride", options.context_stride, context, "the context's length"),
        ("stride", options.stride or 1, context, "the context's length"),
    ):
        if value > limit:
            raise OptionError(f"{name} has {value}, which is above {what}, {limit}.")


def chat_options(options: Options) -> list[str]:
    """Those in use that need messages. Any other prompt has no thinking to turn off."""
    used = (name for name in options.in_use if name in (*FOR_THE_TEMPLATE, "max_reasoning_tokens"))
    return [name for name in used if getattr(options, name) != "none"]


def check_without_messages(options: Options) -> None:
    """For a prompt that no chat template writes."""
    for name in chat_options(options):
        raise OptionError(
            f"{name} is for a chat, so the prompt should be messages, such as "
            '[{"role": "user", "content": "Hi"}]. On the command line, add --chat.'
        )


def _conflicts(method: str, options: Options) -> Iterator[str]:
    used = options.in_use
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        yield (
            f"min_tokens={options.min_tokens} is above max_tokens={options.max_tokens}. "
            "Lower the first or raise the second."
        )
    if method == "score" and "eos_token_id" in used and not options.end:
        yield "score uses eos_token_id only with end=True."
    if method != "generate" and options.speculate not in (0, "auto"):
        yield f"{method} has no use for speculate={options.speculate}, which is for generate."
    if method == "perplexity" and options.context_length == 1:
        yield "perplexity needs a context_length of at least 2."
    for name in used if "dry_multiplier" not in options.model_fields_set else ():
        if name.startswith("dry_"):
            yield f"{name} is for DRY, which is off. Set dry_multiplier too, such as to 0.8."
    constraints = [name for name in used if name in CONSTRAINTS]
    if len(constraints) > 1:
        yield f"{' and '.join(constraints)} each constrain the whole text. Give one."
    for name in "never_end", "ignore_eos":
        if options.callable_tools and name in used:
            yield f"tools need an end token after a call, which {name} prevents. Give one."
        if constraints and name in used:
            yield f"{constraints[0]} finishes with an end token, which {name} prevents. Give one."
    if "tool_choice" in used:
        yield from _tool_conflicts(options)
    if options.width is not None:
        yield from _beam_conflicts(options, options.width)


def _tool_conflicts(options: Options) -> Iterator[str]:
    known = [tool["function"]["name"] for tool in options.tools]
    for name in read_choice(options.tool_choice)[1] or ():
        if name not in known:
            yield (
                f"tool_choice names {reprlib.repr(name)}, which is not one of the tools. Give "
                f'"auto", "none", "required" or one of {reprlib.repr(known)}.'
            )
    if options.must_call and not known:
        yield 'tool_choice="required" needs tools.'


def _beam_conflicts(options: Options, width: int) -> Iterator[str]:
    if options.n > width:
        yield f"n={options.n} is above width={width}, the beams that there are. Raise width."
    if options.effective_temperature > 0:
        cause = "temperature" if options.temperature else options.filters[0]
        for name in "groups", "diversity", "early_stopping":
            if name in options.in_use:
                yield f"{cause} makes beam_search stochastic, and that has no use for {name}."
    for name in FILTERS if options.temperature == 0 else ():
        if name in options.filters:
            yield f"{name} is for sampling, so beam_search needs a temperature above 0 for it."
    if width % options.groups:
        yield f"groups={options.groups} does not divide width={width}. Change either."
    if (options.groups > 1) != (options.diversity > 0):
        yield "A diverse beam_search needs both groups above 1 and diversity above 0."
