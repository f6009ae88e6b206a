"""The fastest way: a call whose settings are all options of Umbel's is one request."""

import math
from collections import defaultdict, deque
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from umbel.api.language_model import LanguageModel
from umbel.api.stream import Stream
from umbel.arguments import GenerateArgs
from umbel.errors import OptionError
from umbel.patching.call import GenerateCall


def run_translated(lm: LanguageModel, call: GenerateCall) -> Any | None:
    """None, with nothing done, if no options mean just what the call does."""
    if not _needs_only_tokens(call) or (options := _options(call, lm.vocab_size)) is None:
        return None
    config = call.config
    try:
        if config.num_beams > 1:
            return _beam_search(lm, call, options)
        if config.do_sample:
            options["seed"] = int(torch.randint(2**62, ()))  # so torch.manual_seed repeats it
        stream = lm.stream(call.prompts, **options)
    except OptionError:  # transformers allows wider ranges
        return None
    with stream:
        ids = _sample(stream, call)
    output = GenerateEncoderDecoderOutput if call.has_encoder else GenerateDecoderOnlyOutput
    return output(sequences=ids) if config.return_dict_in_generate else ids


def _needs_only_tokens(call: GenerateCall) -> bool:
    config, own_criteria = call.config, call.given.get("stopping_criteria") or ()
    has_details = config.output_scores or config.output_logits or config.num_beams > 1
    if config.return_dict_in_generate and has_details:  # of beams, their indices
        return False
    if call.given.get("logits_processor") or (call.has_encoder and call.width > 1):
        return False
    if config.num_beams > 1:
        return not (config.do_sample or config.stop_strings or config.max_time or own_criteria)
    # These two would replace the config's. Any other may use a GPU while Umbel captures a graph.
    limits = EosTokenCriteria, MaxLengthCriteria
    return all(call.input_ids.is_cpu and not isinstance(each, limits) for each in own_criteria)


def _options(call: GenerateCall, vocab_size: int) -> GenerateArgs | None:
    """From the processors that transformers made of the config, whose order is Umbel's too."""
    is_padded = not call.has_encoder and min(map(len, call.prompts)) < call.width
    options: GenerateArgs = {
        "n": call.config.num_return_sequences,
        "max_tokens": call.new_tokens,
        "temperature": float(bool(call.config.do_sample)),
        "bos_token_id": call.start_token,
        "eos_token_id": [token for token in _end_tokens(call) if 0 <= token < vocab_size],
    }
    for each in call.processors:
        match type(each).__name__:
            case "TemperatureLogitsWarper":
                options["temperature"] = each.temperature
            case "TopKLogitsWarper":
                options["top_k"] = each.top_k
            case "TopPLogitsWarper" if each.top_p > 0:
                options["top_p"] = each.top_p
            case "MinPLogitsWarper":
                options["min_p"] = each.min_p
            case "TypicalLogitsWarper":
                options["typical_p"] = each.mass
            # Umbel never sees the padding, which these count unless they are told its length.
            case "RepetitionPenaltyLogitsProcessor" if (
                not is_padded or each.prompt_ignore_length is not None
            ):
                options["repetition_penalty"] = each.penalty
            case "NoRepeatNGramLogitsProcessor" if not is_padded:
                options["no_repeat_ngram"] = each.ngram_size
            case "MinLengthLogitsProcessor" | "MinNewTokensLengthLogitsProcessor":
                least = call.config.min_length - call.width  # it has min_new_tokens in it by now
                options["min_tokens"] = min(max(least, 0), call.new_tokens)
            case "SuppressTokensLogitsProcessor":
                options["logit_bias"] = dict.fromkeys(each.suppress_tokens.tolist(), -math.inf)
            # There a word can begin in the padding and, before version 5, not at a row's start.
            case "NoBadWordsLogitsProcessor" if call.leading_tokens.isdisjoint(
                word[0] for word in each.sequence_bias if len(word) > 1
            ):
                options["bad_words"] = list(each.sequence_bias)
            case _:
                return None
    return options


def _sample(stream: Stream, call: GenerateCall) -> torch.Tensor:
    """Umbel runs ahead, while the streamer and the criteria get a column of tokens at a time."""
    streamer, pad, copies = call.given.get("streamer"), _pad_token(call), call.copies
    arrived: defaultdict[int, deque[int]] = defaultdict(deque)

    def next_token(row: int) -> int:
        while not arrived[row]:
            event = next(stream)
            end = [] if event.end_token is None else [event.end_token]
            arrived[event.prompt_index * copies + (event.index or 0)] += event.tokens + end
        return arrived[row].popleft()

    ids = call.input_ids.cpu()  # [rows, time]
    ended = torch.zeros(len(ids), dtype=torch.bool)
    if streamer is not None:
        streamer.put(ids)
    while not all(flags := ended.tolist()):
        tokens = [
            pad if flag and pad is not None else next_token(i) for i, flag in enumerate(flags)
        ]
        column = torch.tensor(tokens, device="cpu")
        ids = torch.cat([ids, column[:, None]], 1)
        if streamer is not None:
            streamer.put(column)
        ended |= call.criteria(ids, None)
    stream.close()  # before the device is touched
    if streamer is not None:
        streamer.end()
    return ids.to(call.input_ids.device)


def _beam_search(
    lm: LanguageModel, call: GenerateCall, options: GenerateArgs
) -> torch.Tensor | None:
    config = call.config
    options["width"] = config.num_beams
    options["length_penalty"] = config.length_penalty
    options["early_stopping"] = config.early_stopping
    rows = [
        beam.tokens + ([] if beam.end_token is None else [beam.end_token])
        for generation in lm.generate(call.prompts, **options)
        for beam in generation.completions
    ]
    starts = call.input_ids[:: call.copies].repeat_interleave(config.num_return_sequences, 0)
    if len(rows) < len(starts):  # transformers makes up the number with banned sequences
        return None
    # Its beam search takes a pad_token_id of 0 for none.
    longest, fill = max(map(len, rows)), [_pad_token(call) or next(iter(_end_tokens(call)), -1)]
    padded = [row + fill * (longest - len(row)) for row in rows]
    return torch.cat([starts, torch.tensor(padded, device=starts.device)], 1)


def _end_tokens(call: GenerateCall) -> list[int]:
    return _ids(call.config.eos_token_id)


def _pad_token(call: GenerateCall) -> int | None:
    """Without an end token there is no padding, and a row goes on until all have stopped."""
    ends = _end_tokens(call)
    return (_ids(call.config.pad_token_id) or ends)[0] if ends else None


def _ids(value: Any) -> list[int]:
    return [] if value is None else torch.as_tensor(value).flatten().tolist()
