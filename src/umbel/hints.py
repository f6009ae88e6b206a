"""What an unknown name may have meant."""

import difflib
from collections.abc import Collection

# The arguments of transformers' `generate`, and the option that does each one's job, if any does.
TRANSFORMERS_NAMES: dict[str, str | None] = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "do_sample": "temperature",
    "num_return_sequences": "n",
    "num_beams": "width",
    "num_beam_groups": "groups",
    "diversity_penalty": "diversity",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "stop_strings": "stop",
    "bad_words_ids": "bad_words",
    "suppress_tokens": "logit_bias",
    "sequence_bias": "logit_bias",
    "logits_processor": "processors",
    "decoder_start_token_id": "bos_token_id",
    "prompt_lookup_num_tokens": "speculate",
    "output_scores": "top_logprobs",
    "input_ids": None,
    "pad_token_id": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "generation_config": None,
    "output_logits": None,
    "return_dict_in_generate": None,
    "stopping_criteria": None,
    "streamer": None,
}


def did_you_mean(name: str, known: Collection[str]) -> str | None:
    """By its meaning where that is known: pad_token_id only looks like eos_token_id."""
    if name in TRANSFORMERS_NAMES:
        close = [each for each in known if each == TRANSFORMERS_NAMES[name]]
    else:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else None
