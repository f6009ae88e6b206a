"""Folders as transformers' Trainer and TRL leave them."""

import json
import shutil
import sys
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import umbel
from tests.support import oracle, tiny
from tests.support.hub_models import assert_same, llama_like, save
from tests.support.refusals import refusal
from tests.support.shell import run

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 36), "v_head.summary.bias": torch.ones(1)}


def fit(model, folder):
    """Saves at steps 2, 4, 6, 8 and 10, of which 8 is the last as text. It saves no tokenizer."""
    rows = [dict.fromkeys(("input_ids", "labels"), tiny.random_ids(8, seed)) for seed in range(2)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=10, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    tiny.write_tokenizer(fit(save(llama_like(), root / "base"), root / "whole"))
    fit(peft.get_peft_model(oracle.load(root / "base"), peft.LoraConfig(r=4)), root / "lora")
    return root


def with_adapter(runs, step):
    return peft.PeftModel.from_pretrained(oracle.load(runs / "base"), runs / "lora" / step).eval()


def test_the_newest_checkpoint_by_number(runs):
    (runs / "whole/checkpoint-12").mkdir()  # the trainer has only begun to write it
    with pytest.warns(umbel.UmbelWarning, match="newest, checkpoint-10,"):
        lm = umbel.load(runs / "whole")
    assert_same(lm, oracle.load(runs / "whole/checkpoint-10"))
    assert lm.info.folder == str(runs / "whole/checkpoint-10")


@pytest.mark.parametrize("chosen", ["checkpoint-2", "checkpoint-2/model.safetensors"])
def test_a_chosen_checkpoint(runs, chosen):
    with warnings.catch_warnings(action="error"):
        lm = umbel.load(runs / "whole", checkpoint=chosen)
    assert_same(lm, oracle.load(runs / "whole/checkpoint-2"))


def test_a_checkpoint_that_is_not_there(runs):
    message = refusal(runs / "whole", checkpoint="checkpoint-3")
    assert "checkpoint-3 is missing" in message
    assert "Choose one of checkpoint-10, checkpoint-8" in message


def test_a_final_model_comes_before_its_checkpoints(runs, tmp_path):
    shutil.copytree(runs / "whole", tmp_path, dirs_exist_ok=True)
    final = save(llama_like(hidden_size=24), tmp_path)
    with warnings.catch_warnings(action="error"):
        assert_same(umbel.load(tmp_path), final)
    assert umbel.load(tmp_path, checkpoint="checkpoint-4").info.width == 36


def test_an_adapters_checkpoints(runs):
    for source, options in (runs / "lora", {}), (runs / "base", {"adapter": runs / "lora"}):
        with pytest.warns(umbel.UmbelWarning, match="newest, checkpoint-10,"):
            assert_same(umbel.load(source, **options), with_adapter(runs, "checkpoint-10"))
    lm = umbel.load(runs / "lora", checkpoint="checkpoint-2")
    assert_same(lm, with_adapter(runs, "checkpoint-2"))


@pytest.mark.parametrize("chosen", ["best", "best/adapter_model.safetensors"])
def test_a_chosen_adapter_comes_before_the_final_one(runs, tmp_path, chosen):
    shutil.copytree(runs / "lora/checkpoint-10", tmp_path, dirs_exist_ok=True)
    shutil.copytree(runs / "lora/checkpoint-2", tmp_path / "best")
    assert_same(umbel.load(tmp_path, checkpoint=chosen), with_adapter(runs, "checkpoint-2"))


def test_the_command_line_says_once_which_it_took(runs, tmp_path):
    (tmp_path / "in.txt").write_text("Once\n")
    flags = tmp_path / "out.jsonl", "-m", runs / "whole", "--max-tokens", "2"
    _, errors = run([sys.executable, "-m", "umbel", "batch", tmp_path / "in.txt"], *flags)
    assert errors.count("newest, checkpoint-10,") == 1
    assert json.loads((tmp_path / "out.jsonl").read_text())


@pytest.mark.parametrize(
    ("name", "has_config"),
    [("pytorch_model.bin", False), ("pytorch_model.bin", True), ("value_head.bin", False)],
)
def test_a_value_head_beside_an_adapter(runs, tmp_path, name, has_config):
    shutil.copytree(runs / "lora/checkpoint-2", tmp_path, dirs_exist_ok=True)
    torch.save(VALUE_HEAD, tmp_path / name)
    if has_config:
        shutil.copy(runs / "base/config.json", tmp_path)
    assert_same(umbel.load(tmp_path), with_adapter(runs, "checkpoint-2"))


def test_an_older_trainers_whole_state_beside_an_adapter(runs, tmp_path):
    shutil.copytree(runs / "lora/checkpoint-2", tmp_path, dirs_exist_ok=True)
    model = with_adapter(runs, "checkpoint-2")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(umbel.load(tmp_path), model)


def test_a_value_head_among_the_weights(runs, tmp_path):
    shutil.copytree(runs / "base", tmp_path / "base")
    shutil.copytree(runs / "lora/checkpoint-2", tmp_path / "lora")
    for path in tmp_path.glob("*/*.safetensors"):
        save_file(load_file(path) | VALUE_HEAD, path, {"format": "pt"})
    assert_same(umbel.load(tmp_path / "base"), oracle.load(tmp_path / "base"))
    lm = umbel.load(tmp_path / "base", adapter=tmp_path / "lora")
    assert_same(lm, with_adapter(runs, "checkpoint-2"))
