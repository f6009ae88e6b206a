"""Run lm-evaluation-harness on Umbel's server and on transformers, and compare every likelihood.

    .venv/bin/pip install fastapi prometheus-client uvicorn 'lm-eval[api,hf]'
    python examples/lm_eval_agreement.py [MODEL]

It exits with 1 if they disagree. The task is written here, so only the model is downloaded.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

TOLERANCE = 1e-3  # of a summed log-probability, with both in float32
QUESTIONS = {  # the first choice is right
    "The capital of France is": ["Paris", "London", "a small town in Peru"],
    "Two plus two equals": ["four", "seventeen", "purple"],
    "Water freezes at zero degrees": ["Celsius", "of freedom", "north"],
    "The opposite of hot is": ["cold", "tall", "a sandwich"],
    "Monday, Tuesday, Wednesday,": ["Thursday", "January", "Jupiter"],
    "She ordered a café au": ["lait", "猫", "revoir"],
    "Bees make honey, and cows give": ["milk", "lectures", "wool and eggs"],
    "10, 11, 12, 13,": ["14, 15", "99, 3", "12, 11"],
}


@contextmanager
def serving(model: str) -> Iterator[str]:
    command = [sys.executable, "-m", "umbel", "serve", "-m", model, "--dtype=float32", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (url := re.search(r"http://\S+/v1", said)):
                said += (line := server.stderr.readline())
                if not line:
                    sys.exit(said)
            yield url[0]
        finally:
            server.terminate()


def likelihoods(kind: str, **arguments: object) -> list[tuple[float, bool]]:
    """For each choice: its log-likelihood, and whether greedy decoding would have written it."""
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    task = {
        "task": "small_facts",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    results = lm_eval.simple_evaluate(
        kind, arguments, [task], task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
    )
    print(f"{kind}: accuracy {results['results']['small_facts']['acc,none']:.3f}")
    return [pair for row in results["samples"]["small_facts"] for pair in row["filtered_resps"]]


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with serving(model) as url:
    endpoint = {"base_url": f"{url}/completions", "tokenizer_backend": "remote"}
    served = likelihoods("local-completions", model=model, batch_size=8, **endpoint)
direct = likelihoods("hf", pretrained=model, dtype="float32", device="cpu", add_bos_token=False)

gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, direct, strict=True))
greedy = [[is_greedy for _, is_greedy in pairs] for pairs in (served, direct)]
print(f"{len(served)} log-likelihoods differ by at most {gap:.1e}.")
print(f"Greedy choices: {sum(greedy[0])} on the server, {sum(greedy[1])} in transformers.")
sys.exit(gap > TOLERANCE or greedy[0] != greedy[1])
