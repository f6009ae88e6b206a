"""What `OUTPUT.job` tells apart, and that records which are on users' disks stay readable.

Umbel 0.1.0 wrote the jobs in records/, and the `version_1_model` and `tokenizer` hashes in
models.json. Never update a hash there: a change to one refuses every unfinished job.
"""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

import umbel
from tests.jobs import fixed_models
from tests.jobs.fixed_models import MODELS, RECORDS
from tests.support import tiny
from tests.text.test_fine_tuned_tokenizers import framing
from umbel.backends.native import _kernels
from umbel.jobs import fingerprint as fingerprints
from umbel.jobs.job import JobSpec
from umbel.jobs.ray_actors import Worker
from umbel.jobs.recipe import Recipe

FLAGS = ["--max-tokens", "3", "-n", "2"]


def hashes(folder, options, version_1=False):
    with umbel.load(folder, **options) as lm:
        return fingerprints.fingerprint(lm.info, options, version_1=version_1)


def change_a_weight(path):
    tensors = load_file(path)
    max(tensors.values(), key=np.size).flat[0] += 1
    save_file(tensors, path)


@pytest.fixture
def job(batch):
    """Runs the job of records/, among copies of its files."""
    for path in RECORDS.iterdir():
        shutil.copy(path, ".")
    fixed_models.write("llama", Path("llama"))
    return lambda output, *flags, status=0: batch(
        "in.txt", output, *FLAGS, *flags, status=status, model="./llama"
    )


@pytest.mark.parametrize("name", MODELS)
def test_no_hash_changes(tmp_path, name):
    found = hashes(tmp_path / "m", fixed_models.write(name, tmp_path / "m"), version_1=True)
    for what in "model", "version_1_model", "tokenizer":
        assert found[what] == MODELS[name][what], what
    assert found["version_1_tokenizer"] == MODELS[name]["tokenizer"]


@pytest.mark.parametrize(
    ("change", "recorded"),
    [
        (framing("<s> $A </s>"), "b18e1582f8a94b53"),
        (
            lambda tokenizer: tokenizer.add_special_tokens(["<image_soft_token>"]),
            "6800e6480120e7f0",
        ),
    ],
    ids=["add_eos_token", "Gemma's image token"],
)
def test_version_1s_hash_of_a_tokenizer_that_is_now_read_otherwise(tmp_path, change, recorded):
    options = fixed_models.write("llama", folder := tmp_path / "m")
    change(tokenizer := tiny.Tokenizer.from_file(str(folder / "tokenizer.json")))
    tokenizer.save(str(folder / "tokenizer.json"))
    assert hashes(folder, options, version_1=True)["version_1_tokenizer"].startswith(recorded)


def test_only_what_can_matter_makes_another_model(tmp_path):
    options = fixed_models.write("peft", folder := tmp_path / "m")
    seen = [MODELS["peft"]["model"]]
    config, lora = folder / "config.json", folder / "lora/adapter_config.json"
    config.write_text(json.dumps(dict(reversed(json.loads(config.read_text()).items())), indent=3))
    tiny.edit_json(config, transformers_version="9", use_cache=False, attention_dropout=0.5)
    tiny.edit_json(lora, base_model_name_or_path="moved", lora_dropout=0.5, target_modules=["v"])
    buffers = {"scalar": np.array(1.0), "empty": np.ones((2, 0)), "mask": np.ones(3, bool)}
    buffers = {f"{name}.rotary_emb.inv_freq": values for name, values in buffers.items()}
    save_file(load_file(folder / "model.safetensors") | buffers, folder / "model.safetensors")
    assert hashes(folder, options)["model"] == seen[0]

    for change in (
        lambda: tiny.edit_json(config, rms_norm_eps=0.1),
        lambda: tiny.edit_json(lora, lora_alpha=5),
        lambda: change_a_weight(folder / "model.safetensors"),
        lambda: change_a_weight(options["adapter"]),
        lambda: options.pop("adapter"),
    ):
        change()
        seen.append(hashes(folder, options)["model"])
    assert len(set(seen)) == len(seen)


def test_a_training_run_is_its_weights_and_their_settings(tmp_path):
    import torch

    options = fixed_models.write("a run", folder := tmp_path / "m")
    saved = torch.load(folder / "latest.pt")
    torch.save(saved | {"iteration": 9}, folder / "latest.pt")
    tiny.edit_json(folder / "run_config.json", lr=0.5, out_dir="moved")
    assert hashes(folder, options)["model"] == MODELS["a run"]["model"]
    saved["model"]["ln_final.weight"][0] += 1
    torch.save(saved, folder / "latest.pt")
    assert hashes(folder, options)["model"] != MODELS["a run"]["model"]


@pytest.mark.filterwarnings("always::umbel.UmbelWarning")
def test_unfinished_jobs_of_version_1_resume(job):
    job("new.jsonl", "--seed", "7")
    kept = Path("cut.jsonl").read_bytes().splitlines(keepends=True)[:2]
    expected = [*kept, *Path("new.jsonl").read_bytes().splitlines(keepends=True)[2:]]
    for output in "cut.jsonl", "cut.parquet":
        resumed, finished = job(output), job(output)
        assert "Resuming after 2 of 6" in resumed
        assert resumed.count("warning") == resumed.count("did not record its instruction set") == 1
        assert "already has all 6" in finished
        assert "warning" not in finished
    assert Path("cut.jsonl").read_bytes() == b"".join(expected)
    logprobs = [[c["logprobs"] for c in json.loads(line)["completions"]] for line in expected]
    rows = pq.read_table("cut.parquet")["completions"].to_pylist()
    assert [[c["logprobs"] for c in row] for row in rows] == logprobs
    ours, theirs = (pq.read_metadata(f"{name}.parquet").metadata for name in ("cut", "done"))
    assert ours[b"umbel_job"] == theirs[b"umbel_job"]


@pytest.mark.filterwarnings("always::umbel.UmbelWarning")
def test_version_1_resumes_on_a_model_that_now_has_another_end_token_and_says_so(job):
    """It hashed the config's end token, and not the tokenizer's."""
    job("new.jsonl")
    tiny.edit_json(Path("llama/tokenizer_config.json"), eos_token="<|turn|>")
    resumed = job("cut.jsonl")
    assert "Resuming after 2 of 6" in resumed
    assert "started or ended this model's texts wrongly" in resumed
    assert "different tokenizer" in job("new.jsonl", status=2)


@pytest.mark.filterwarnings("ignore:.*may differ")
def test_options_that_version_1_lacked_count_only_if_they_are_in_use(job):
    for flag in "--token-healing", "--bad-words=a", "--dry-multiplier=1", "--top-n-sigma=1":
        assert f"different {flag[2:].split('=')[0].replace('-', '_')}" in job(
            "cut.jsonl", flag, status=2
        )
    defaults = "--dry-multiplier=0", "--dry-base=1.75", "--top-n-sigma=0", "--logprobs-mode=raw"
    assert "Resuming after 2 of 6" in job("cut.jsonl", *defaults)


@pytest.mark.filterwarnings("always::umbel.UmbelWarning")
def test_json_lines_under_a_csv_name_stay_so(job):
    """0.1.0 refused that name, but not a link to it, and its files may be renamed."""
    job("new.jsonl", "--seed", "7")
    kept = Path("cut.csv").read_bytes().splitlines(keepends=True)[:2]
    said = job("cut.csv")
    assert "Resuming after 2 of 6" in said
    assert "holds JSON Lines" in said
    assert "already has all 6" in job("cut.csv")
    rest = Path("new.jsonl").read_bytes().splitlines(keepends=True)[2:]
    assert Path("cut.csv").read_bytes() == b"".join(kept + rest)
    assert not Path("cut.csv.partial").exists()
    job("cut.csv", "--overwrite")
    assert Path("cut.csv").read_text("utf-8-sig").startswith('"prompt","text"')


@pytest.mark.filterwarnings("always::umbel.UmbelWarning")
def test_version_1_with_a_template_a_system_message_and_a_schema(job, batch):
    Path("template").write_text("Say {a.b}\n")
    flags = ["--chat", "--system", "{a.b}", "--json-schema", '{"type": "boolean"}']
    said = batch("in.txt", "schema.parquet", "--template", "template", *flags, model="./llama")
    assert "Resuming after 2 of 6" in said
    rows = pq.read_table("schema.parquet").to_pylist()
    assert [row["parsed"] for row in rows] == [
        None,
        None,
        *(json.loads(r["text"]) for r in rows[2:]),
    ]


@pytest.mark.parametrize("output", ["done.jsonl", "done.parquet"])
def test_a_finished_job_of_version_1_is_left_alone(job, output):
    assert "already has all 6" in job(output)
    assert Path(output).read_bytes() == (RECORDS / output).read_bytes()


@pytest.mark.parametrize("output", ["cut.jsonl", "cut.parquet", "done.parquet"])
def test_version_1_refuses_another_model_and_is_replaced_by_version_2(job, output):
    change_a_weight("llama/model.safetensors")
    assert "different model" in job(output, status=2)
    assert "Wrote 6 rows" in job(output, "--overwrite", "--seed", "7")
    job("new.jsonl", "--seed", "7")
    assert Path(f"{output}.job").read_text() == Path("new.jsonl.job").read_text()
    assert json.loads(Path("new.jsonl.job").read_text())["umbel_batch"] == 2


def test_other_jobs_do_not_pay_for_the_hash_of_version_1(job, monkeypatch):
    monkeypatch.setattr(fingerprints, "as_version_1", pytest.fail)
    assert "Wrote 6 rows" in job("new.jsonl")
    assert "already has all 6" in job("new.jsonl")


@pytest.mark.parametrize(
    ("recorded", "reason"),
    [
        ({}, None),
        ({"umbel": "0.0.1"}, f"Umbel 0.0.1 (now {umbel.__version__})"),
        ({"instruction_set": "mmx"}, "the instruction set mmx (now "),
        ({"umbel": "0.0.1", "instruction_set": "mmx"}, ") and the instruction set mmx"),
    ],
)
def test_another_build_resumes_with_one_warning(job, recorded, reason):
    job("out")
    whole, settings = Path("out").read_bytes(), json.loads(Path("out.job").read_text())["settings"]
    assert recorded.keys() <= settings.keys()
    tiny.edit_json(Path("out.job"), settings=settings | recorded)
    assert "may differ" not in job("out")  # no rows remain
    Path("out").write_bytes(whole[:-9])
    said = [line for line in job("out").splitlines() if "remaining rows may differ" in line]
    assert [reason in line for line in said] == [True] * bool(reason)
    assert Path("out").read_bytes() == whole


def test_other_kernels_resume_with_a_warning_that_names_both(job, monkeypatch):
    fastest, *others = _kernels.instruction_sets()
    if not others:
        pytest.skip("this CPU has one instruction set")
    monkeypatch.setenv("UMBEL_ISA", fastest)
    job("out")
    Path("out").write_bytes(Path("out").read_bytes()[:-9])
    monkeypatch.setenv("UMBEL_ISA", others[0])
    said = job("out")
    assert "Resuming after 5 of 6" in said
    assert f"it began with the instruction set {fastest} (now {others[0]})" in said


def test_a_worker_may_have_another_build_but_not_another_model(llama_folder, monkeypatch):
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)  # a worker replaces it
    work = JobSpec(str(llama_folder), {}, Recipe({"max_tokens": 1}))
    chunks = pa.table({"rows": [pickle.dumps([(row, {"prompt": "a"})]) for row in range(2)]})
    own = hashes(llama_folder, {})
    answers = Worker(work, 0, own | {"instruction_set": "mmx"})(chunks)["answers"]
    (first, [warning]), (second, later) = map(pickle.loads, answers)
    assert (len(first), len(second), later) == (1, 1, [])
    assert "the instruction set mmx" in warning
    with pytest.raises(umbel.CheckpointError, match="another model"):
        Worker(work, 0, own | {"model": "0f"})(chunks)
