"""What a worker is asked besides its times."""

import random
from typing import Any


def kernels(engine: Any) -> dict[str, Any]:
    info = engine.lm.info
    return {"kernels": info.kernels, "graphs": info.compiled, "bit_identical": info.bit_identical}


def distinct_results(engine: Any, length: int, steps: int) -> dict[str, int]:
    """One seeded request with no cache, from the cache, among its own samples and in crowds."""
    lm, rng = engine.lm, random.Random(0)
    options = {"top_k": 40, "top_p": 0.9, "temperature": 0.9, "max_tokens": steps}

    def text(length: int) -> list[int]:
        return [rng.randrange(10, lm.info.vocab_size) for _ in range(length)]

    def result(others: int, samples: int, **more: Any) -> tuple[tuple[float, ...], ...]:
        prompts = [*(text(rng.randrange(1, length)) for _ in range(others)), prompt]
        seeds = [7] * len(prompts)
        generations = lm.generate(
            prompts, seed=seeds, n=samples, ignore_eos=True, **options, **more
        )
        first = generations[-1].completions[0]
        return tuple(first.tokens), tuple(first.logprobs)

    prompt = text(length)
    results = [result(0, 1, use_cache=False), result(0, 1), result(0, 1)]
    for others, samples in (0, 3), (1, 1), (3, 2), (7, 4), (20, 1), (0, 200), (2, 40):
        lm._thread.between_steps(_empty_the_cache).result()  # so the prompt is read in company
        results.append(result(others, samples))
    texts = {tokens for tokens, _ in results}
    return {"runs": len(results), "results": len(set(results)), "texts": len(texts)}


def _empty_the_cache(engine: Any) -> None:
    runner = engine.runner
    engine.swap_runner(lambda: runner)
