"""How byte-level BPE splits a text into words. A GGUF file has only the rule's name."""

from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each splits the words that those before it left
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # where the file does not say


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_SPACES}",)


def _like_gpt4o(digits: int, suffix: str = "") -> tuple[str]:
    """A capital starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_NAMES = {
    Rule((_GPT2,)): "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum "
    "exaone4",
    Rule((r"\p{N}", _GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b "
    "mellum2",
    Rule(_like_gpt4(3)): "dbrx smaug-bpe",
    Rule(_like_gpt4(3), ignore_merges=True, add_bos=True): "llama-bpe llama3 llama-v3 lfm2 "
    "falcon3 falcon-h1 midm-2.0",
    Rule(_like_gpt4(1)): "qwen2 deepseek-r1-qwen stablelm2 megrez kormo",
    Rule(_like_gpt4(1, r"\p{L}\p{M}")): "qwen35",
    Rule(_like_gpt4o(1), ignore_merges=True, add_bos=True): "tekken pixtral",
    Rule(_like_gpt4o(3, f"{_SUFFIX}?")): "gpt-4o llama4 kanana2",
    Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")): (
        "deepseek-coder"
    ),
    Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")): "default",  # llama.cpp's guess
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}

# For files that name no rule. Old ones do not, and Ollama keeps the rule in each model's code.
RULE_OF_ARCHITECTURE = {
    **dict.fromkeys(("gpt2", "gptneox"), "gpt-2"),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "mistral3": "tekken",
    "olmoe": "olmo",
}
