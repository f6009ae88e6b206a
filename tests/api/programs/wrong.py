"""A user's program in which mypy must refuse each line of `main`. It is never run."""

import umbel
from umbel.jobs import Predictor


async def main(lm: umbel.LanguageModel) -> None:
    umbel.load("model", dtyp="int8")
    umbel.load("model", dtype="int3")
    umbel.from_torch(print, None, adapter="lora")
    Predictor("model", top_kk=3)
    Predictor("model", pad_id=0)
    Predictor("model", seed=[1])
    Predictor("model", load={"thread": 1})
    lm.generate("a", temprature=1)
    lm.generate("a", temperature="hot")
    lm.generate(["a"], max_tokens=1.5)
    lm.generate("a", stop=[1])
    lm.generate("a", seed="1")
    lm.generate("a", json_schema=int)
    lm.generate("a", stride=2)
    lm.generate([[1]], attention_mask="1")
    await lm.agenerate("a", overflow="wrap")
    lm.stream("a", end=True)
    lm.astream("a", processors=[len])
    lm.beam_search("a", early_stopping="always")
    lm.score("a", ["b"], top_k=3)
    lm.perplexity("a", bos_token_id=1)
    lm.encode("a", max_tokens=1)
    lm.prefill("a", n=2)
