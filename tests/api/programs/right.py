"""A user's program that mypy must accept. It is never run."""

from pathlib import Path
from typing import Any, Unpack, assert_type

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

import umbel
from umbel import arguments
from umbel.jobs import Predictor


class Answer(BaseModel):
    text: str


def flatten(tokens: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.zeros_like(logits)


def ask(lm: umbel.LanguageModel, **options: Unpack[arguments.GenerateArgs]) -> str:
    return lm.generate("a", **options).text


async def main(module: Any, untyped: dict[str, Any], bias: dict[int, float]) -> None:
    settings: arguments.LoadArgs = {"adapter": Path("lora"), "cache_memory": "2GB", "threads": None}
    lm = umbel.load(Path("model"), **settings)
    umbel.load("model", cache_memory=2e9, dtype="int8", tokenizer="gpt2", device="cuda:1")
    umbel.from_torch(module, module, chat_template=Path("chat.jinja"), compile=True)
    Predictor("model", load={"dtype": "int4"}, seed=1, n=2, width=4, labels=["a"], end=True)

    assert_type(lm.generate("a", max_tokens=None, top_p=None, stop="x"), umbel.Generation)
    assert_type(lm.generate(["a"], seed=[1], stop=("x", "y")), list[umbel.Generation])
    assert_type(await lm.agenerate("a", json_schema=Answer, width=2), umbel.Generation)
    assert_type(lm.beam_search("a", early_stopping="never", temperature=1), umbel.Generation)
    assert_type(lm.score("a", ["b"], end=True, eos_token_id=1), umbel.Generation)
    assert_type(lm.perplexity(["a"], stride=2, context_length=4), list[float])
    assert_type(lm.encode("a", parse_special=False), list[int])
    assert_type(lm.prefill([0, 1], pad_id=0, bos_token_id=1), umbel.Branch)
    lm.stream("a", json_schema={"type": "string"}, logit_bias=bias, processors=flatten)
    lm.astream("a", json_schema="{}", logit_bias={"7": -np.inf}, processors=[lambda _, x: x])
    ask(lm, **untyped)

    ids = np.ones((2, 3), np.int64)
    lm.generate(ids, attention_mask=ids > 0, seed=np.arange(2), eos_token_id=ids[0])
    lm.generate([[1, 2]], attention_mask=[[0, 1]], top_k=np.int64(3), min_p=np.float32(0.1))

    made = lm.generate(["a", "b"], per_prompt=[{"n": 2}, {}], bad_words=["a", [1, 2]])
    lm.generate("a", bad_words="b", dry_multiplier=1, dry_sequence_breakers="\n")
    assert_type(umbel.to_arrays(made, pad_id=0).logprobs, NDArray[np.float32])
