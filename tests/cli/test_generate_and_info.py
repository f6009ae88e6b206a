"""The `umbel` command, as a real process."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.shell import run

ENDLESS = ["-n", "3000", "--max-tokens", "300", "--ignore-eos", "a"]


@pytest.fixture
def command(llama_folder):
    return [sys.executable, "-m", "umbel", "generate", "-m", str(llama_folder)]


def test_the_prompt_and_its_continuation(command, shared_model):
    text = shared_model.generate("[b]Once", max_tokens=9).text
    assert run(command, "[b]Once", "--max-tokens", "9") == (f"[b]Once{text}\n", "")
    out, err = run(command, "--prompt", "[b]Once", "--max_tokens=9", "--no-echo", "--stats")
    assert out == f"{text}\n"
    assert "9 new tokens" in err


def test_a_command_line_from_a_sampling_script(command, llama_folder, shared_model):
    flags = (
        "--prompt Once --max-new-tokens 9 --strategy top_k --top-k 20 --top_p 0.1 "
        "--temperature 0.8 --num-samples 2 --eos-token-id 0 --no_kv_cache --device cpu --seed 0"
    )
    where = ["--run-dir", llama_folder, "--checkpoint", llama_folder / "model.safetensors"]
    out, err = run(command[:4], *where, *flags.split())
    options = {"max_tokens": 9, "top_k": 20, "temperature": 0.8, "eos_token_id": 0, "seed": 0}
    a, b = (c.text for c in shared_model.generate("Once", n=2, **options).completions)
    assert out == f"=== Sample 1 ===\nOnce{a}\n\n=== Sample 2 ===\nOnce{b}\n"
    assert err == "umbel: warning: --strategy top_k leaves --top-p unused.\n"


def test_json(command, shared_model):
    flags = ["--top-logprobs", "2", "--prompt-logprobs", "--stop", "e", "--stop", "a"]
    out, _ = run(
        command, "Once", "", "--json", "--seed", "1", "-n", "2", "--logit-bias", '{"9": 3}', *flags
    )
    options = {"top_logprobs": 2, "prompt_logprobs": True, "stop": ["e", "a"], "logit_bias": {9: 3}}
    expected = shared_model.generate(["Once", ""], seed=1, n=2, **options)
    assert list(map(json.loads, out.splitlines())) == [each.to_dict() for each in expected]


def test_prompts_from_files_a_pipe_and_nowhere(command, shared_model, tmp_path):
    def prompts(*arguments, **options):
        out, _ = run(command, "--json", "--max-tokens", "0", *arguments, **options)
        return [
            shared_model.tokenizer.decode(json.loads(g)["prompt_tokens"]) for g in out.splitlines()
        ]

    files = []
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (tmp_path / encoding).write_text("Café\nau lait\n", encoding=encoding, newline="\r\n")
        files += ["--prompt-file", tmp_path / encoding]
    assert prompts(*files) == ["Café\nau lait"] * 3
    assert prompts(stdin="猫\n".encode()) == ["猫"]
    assert prompts() == ["<s>"]
    assert prompts("-i", stdin=b"a\r\n" + b"x" * 999 + b"\nb\n", status=2) == ["a", "b"]
    chat = "<s><|turn|>system\nS</s><|turn|>user\nU</s><|turn|>assistant\n"
    assert prompts("--chat", "--system", "S", "U") == [chat]


def test_info(command, llama_folder, shared_model):
    out, _ = run(
        command[:3],
        "info",
        "--checkpoint_path",
        llama_folder / "model.safetensors",
        "--threads",
        "3",
    )
    facts = {line[:17].strip(): line[17:] for line in out.splitlines()}
    assert facts["Parameters"] == f"{shared_model.info.parameters:,}"
    assert facts["Tokenizer"] == "byte-level BPE, 351 tokens"
    assert (facts["Instruction set"], facts["Threads"]) == (shared_model.info.instruction_set, "3")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--top-k", "2.5"], 2, "--top-k"),
        (["--temperature", "nan"], 2, "temperature"),
        (["--temprature", "1"], 2, "--temperature"),
        (["--strategy", "top_p"], 2, "needs --top-p"),
        (["--top-logprobs", "2"], 2, "--json"),
        (["--prompt-file", "missing.txt"], 2, "missing.txt"),
        (["--dtype", "int3"], 2, "dtype"),
        (["x" * 999], 2, "999 tokens"),
        (["-m", "./missing"], 1, "./missing does not exist"),
        (["--cache-memory", "40KB", "x" * 99], 1, "cache_memory"),
    ],
)
def test_a_failure_is_a_line_or_two_on_stderr(command, arguments, status, words):
    out, err = run(command, *arguments, status=status)
    assert out == ""
    assert words in err
    assert len(err.splitlines()) <= 2


@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_ctrl_c_and_a_closed_pipe_end_quietly(command, how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*command, *ENDLESS],
        **pipes,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(10) == b"=== Sample"
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert process.wait(60) == {"interrupt": 130, "close": 141}[how]
        assert process.stderr.read() == b""


def test_on_a_terminal_samples_are_all_printed_and_text_stays_text(command):
    ours, theirs = pty.openpty()
    arguments = [*command, "[red]\x1b]0;x\x07", "-n", "3", "--max-tokens", "40", "--seed", "0"]
    with subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux reports that the terminal closed
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"\x1b]" not in screen
    assert b"=== Sample 3 ===\r\n[red]\\x1b]0;x\\x07" in screen
