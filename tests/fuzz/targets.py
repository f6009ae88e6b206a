"""The parsers. Each target fills a folder, and returns a function that tries one damaged case."""

import csv
import io
import json
import math
import pickle
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq

import umbel
from tests.fuzz.mutations import damaged_bytes, damaged_value
from tests.support import gguf_files, oracle, tiny, trained
from tests.support.gguf_files import Type
from tests.support.gguf_models import MODELS
from tests.support.hub_models import gpt2, llama_like, save, t5
from umbel.checkpoints.families import read_config
from umbel.checkpoints.families.rope import Rope
from umbel.checkpoints.gguf.configs import ARCHITECTURES
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.jobs.job import JobSpec, ThisProcess, run_job
from umbel.jobs.manifest import Manifest, read_manifest
from umbel.jobs.output import Output
from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.recipe import Recipe
from umbel.options import Options
from umbel.text.json_tokenizer import spelled

HI = [{"role": "user", "content": "Hi"}]


def as_json(value):
    return json.dumps(value, default=list).encode()


def as_lines(value):
    lines = map(str, value) if isinstance(value, list) else [str(value)]
    return "\n".join(lines).encode(errors="surrogatepass")


def damaged(draw, value, write, **more):
    if draw.random() < 0.3:
        return damaged_bytes(draw, write(value))
    return write(damaged_value(draw, value, **more))


@contextmanager
def holding(path, data):
    before = path.read_bytes() if path.exists() else None
    path.write_bytes(data)
    try:
        yield
    finally:
        path.unlink() if before is None else path.write_bytes(before)


def use_tokenizer(path):
    tokenizer = read_tokenizer(path).tokenizer
    tokenizer.decode(tokenizer.encode(f"{tiny.TEXT[-60:]}<s><|endoftext|>"))
    tokenizer.decode(range(min(tokenizer.size, 400)))
    tokenizer.encode("<s>", parse_special=False)


def vocabulary(folder):
    tokens, merges = trained.bpe()
    (folder / "merges.pkl").write_bytes(pickle.dumps(merges))
    settings = {"eos_token": "</s>", "added_tokens_decoder": {"1": {"content": "</s>"}}}
    forms = [
        (tokens, pickle.dumps),
        ({i: list(token) for i, token in tokens.items()}, as_json),
        ({spelled(token): i for i, token in tokens.items()}, as_json),
        ([repr(token) for token in tokens.values()], as_json),
        ({i: token.decode("latin-1") for i, token in tokens.items()}, as_json),
        ({"vocab": tokens, "merges": [list(pair) for pair in merges]}, pickle.dumps),
        ({"itos": dict(enumerate(sorted(set(tiny.TEXT + "<s|endoftext>"))))}, pickle.dumps),
    ]

    def attempt(draw):
        value, write = draw.choice(forms)
        files = [write(value), as_json(settings)]
        if draw.random() < 0.8:
            files[0] = damaged(draw, value, write, values=[b"", b"a", b"<s>", b"\xff\xff"])
        else:
            files[1] = damaged(draw, settings, as_json, names=["bos_token", "pad_token", "400"])
        (folder / "vocab").write_bytes(files[0])
        (folder / "tokenizer_config.json").write_bytes(files[1])
        use_tokenizer(folder / "vocab")

    return attempt


def merges(folder):
    tokens, pairs = trained.bpe()
    (folder / "vocab").write_bytes(pickle.dumps(tokens))
    in_gpt2 = [f"{spelled(left)} {spelled(right)}" for left, right in pairs]
    forms = [
        ([list(pair) for pair in pairs], pickle.dumps),
        ([[list(left), list(right)] for left, right in pairs], as_json),
        (in_gpt2, as_json),
        (["#version: 0.2", *in_gpt2], as_lines),
        (list(map(repr, pairs)), as_lines),
        ([(left + b"\t" + right).decode("latin-1") for left, right in pairs], as_lines),
    ]

    def attempt(draw):
        (folder / "merges").write_bytes(damaged(draw, *draw.choice(forms), values=[b"", b"a"]))
        use_tokenizer(folder / "vocab")

    return attempt


def configs(folder):
    from transformers import GPTNeoConfig

    yarn = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0}
    llama3 = yarn | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    neo = {"hidden_size": 8, "num_heads": 2, "num_layers": 2, "vocab_size": tiny.VOCAB}
    models = [
        *(llama_like(kind, head_dim=6) for kind in ("mistral", "qwen2", "qwen3", "gemma3_text")),
        *(llama_like(kind, hidden_size=48) for kind in ("phi3", "gpt_neox")),
        *(llama_like(rope_parameters=rope) for rope in (yarn, llama3)),
        GPTNeoConfig(attention_types=[[["global", "local"], 1]], **neo),
        *(gpt2(), t5()),
    ]
    cases = []  # a file, the keys that count in it, and how to load
    for number, config in enumerate(models):
        base = save(config, model := folder / str(number))
        names = [*type(read_config(model)).model_fields, *Rope.model_fields]
        cases.append((model / "config.json", names, partial(umbel.load, model)))
    names = ["bos_token", "eos_token", "eos_token_id", "decoder_start_token_id", "chat_template"]
    for name in "generation_config.json", "tokenizer_config.json", "tokenizer.json":
        cases.append((model / name, names, partial(umbel.load, model)))

    patterns = {"rank_pattern": {"q": 3}, "alpha_pattern": {"v": 1}}
    peft.get_peft_model(base, peft.LoraConfig(r=2, **patterns)).save_pretrained(folder / "lora")
    with_adapter = partial(umbel.load, model, adapter=folder / "lora")
    cases += [(folder / "lora/adapter_config.json", ["q", "(?i)q", "k)|(q"], with_adapter)] * 2

    save(llama_like(), shards := folder / "shards", max_shard_size=50_000)
    cases.append((shards / "model.safetensors.index.json", [], partial(umbel.load, shards)))
    run = trained.write_run(folder / "run", trained.Plain(tiny.VOCAB + 1, theta=50.0))
    names = ["remove_rope", "use_post_norm", "ffn_type", "eps", "tie_weights", "theta"]
    cases += [(run / "run_config.json", names, partial(umbel.load, run))] * 2

    def attempt(draw):
        path, names, load = draw.choice(cases)
        data = damaged(draw, json.loads(path.read_bytes()), as_json, names=names)
        with holding(path, data), load(threads=1, cache_memory="1MB") as model:
            model.generate(draw.choice(["Once", "", HI]), max_tokens=2)

    return attempt


def as_table(rows, delimiter):
    rows = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue().encode(errors="surrogatepass")


def batch_input(folder):
    """Through a whole job, which must give one line of strict JSON for each row."""
    model = umbel.load(tiny.write_llama(folder / "model"), threads=1)
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}}
    body = {"messages": HI, "max_completion_tokens": 2, "logprobs": 1, "response_format": schema}
    rows = [
        {"id": "007", "prompt": 'Café,\n"a"', "options": {"n": 2, "logit_bias": {"5": 1}}},
        {"id": "8", "messages": HI, "options": {"stop": ["a"]}},
        {"custom_id": "a", "url": "/v1/completions", "body": body},
    ]
    pq.write_table(pa.Table.from_pylist(rows[:1] * 3), parquet := io.BytesIO(), compression=None)
    writers = {
        "in.json": as_json,
        "in.jsonl": lambda v: b"\n".join(map(as_json, v if isinstance(v, list) else [v])),
        "in.csv": partial(as_table, delimiter=";"),
        "in.tsv": partial(as_table, delimiter="\t"),
        "in.txt": as_lines,
    }
    # Not the options by which a row can rightly ask for hours of work.
    names = sorted({*Options.model_fields, "Prompt", "options"} - {"width", "overflow"})
    recipes = [
        Recipe({"max_tokens": 2}),
        Recipe({"max_tokens": 2}, template="{id}: {prompt}", chat=True, system="S"),
        Recipe({}, labels=["a", "b"]),
    ]
    crews = [ThisProcess(model, JobSpec(model.info.source, {}, recipe, 2)) for recipe in recipes]

    def attempt(draw):
        name = draw.choice([*writers, "in.parquet"])
        if name == "in.parquet":
            data = bytearray(parquet.getvalue())
            data[draw.randrange(len(data))] = draw.randrange(256)
        else:
            data = damaged(draw, rows, writers[name], names=names)
            if encoding := draw.choice([None] * 6 + ["utf-16", "cp1252"]):
                data = data.decode(errors="replace").encode(encoding, "replace")
                data = draw.choice([data, damaged_bytes(draw, data)])
        (folder / name).write_bytes(data)
        recipe, crew = draw.choice([*zip(recipes, crews, strict=True)])
        source, path = (
            InputFile(folder / name, recipe.wanted),
            folder / draw.choice(["o", "o.parquet"]),
        )
        with Output(path, folder / name, overwrite=True) as output:
            try:
                run_job(source, output, JobSpec("", {}, recipe), 0, lambda _: nullcontext(crew))
            except umbel.UmbelError as error:
                raise AssertionError("a row ended the job") from error
        if path.suffix:
            records = pq.read_table(path).to_pylist()
        else:
            lines = path.read_text("utf-8").splitlines()
            records = [json.loads(line, parse_constant=int) for line in lines]
        assert [record["row"] for record in records] == list(range(source.count))

    return attempt


def manifests(folder):
    settings = {"input": "0f", "options": {"n": 2}}
    document = json.loads(Manifest(1, settings).dump())

    def attempt(draw):
        (folder / "out.job").write_bytes(damaged(draw, document, as_json))
        read_manifest(folder / "out.job").difference(1, settings)

    return attempt


def gguf_bytes(folder):
    """Damage to a header, most of which is the vocabulary, so it is aimed at the two ends."""
    data = gguf_files.llama().write(path := folder / "model.gguf", Type.Q8_0).read_bytes()
    tokens, names = data.index(b"ggml.tokens") + 60, data.index(b"ggml.token_type")
    keys, end = data.index(b"ggml.bos_token_id"), data.rindex(b".weight") + 40
    spans = (0, tokens), (tokens, names + 40), (keys, end), (keys, end)

    def attempt(draw):
        (start, stop), changed = draw.choice(spans), bytearray(data)
        if draw.random() < 0.2:
            changed[start:stop] = damaged_bytes(draw, data[start:stop])
        for _ in range(draw.choice([1, 1, 3])):
            at, size = draw.randrange(start, stop), draw.choice([1, 1, 4, 8])
            number = draw.choice([0, 1, draw.randrange(44), 2 ** draw.randrange(64), -1])
            changed[at : at + size] = (number % 256**size).to_bytes(size, "little")
        path.write_bytes(changed)
        use_gguf(path)

    return attempt


def gguf_contents(folder):
    """Sound files that say wrong things."""
    models = {name: oracle.auto_class(c).from_config(deepcopy(c)) for name, c in MODELS.items()}
    cases = [gguf_files.converted(model, name.partition(",")[0]) for name, model in models.items()]
    architectures = sorted(ARCHITECTURES)
    keys = sorted({key for case in cases for key in case.keys} | {"nextn_predict_layers"})
    names = sorted({name for case in cases for name in case.tensors})
    values = [0, 1, 2, 3, 8, 33, 4096, 2**24, 2**32 - 1, -1, True, False, "", "yarn", ["a"]]
    values += [0.0, -1.0, 0.5, 1e-45, 3e38, math.nan, math.inf, [0, 2], [1.5] * 4, [True] * 4]

    def attempt(draw):
        case = draw.choice(cases)
        case = replace(case, keys=dict(case.keys), tensors=dict(case.tensors))
        for action in draw.choices(range(8), k=draw.choice([1, 1, 2, 4])):
            name = draw.choice(list(case.tensors))
            if action < 4:
                key = draw.choice(draw.choice([keys, list(case.keys)]))
                case.keys[key] = draw.choice([None, *values])
            elif action == 4:
                case.architecture = draw.choice(architectures)
            elif action == 5:
                case.tensors[draw.choice([*names, "", "blk.99999.x"])] = case.tensors.pop(name)
            else:
                shape = draw.choices([1, 2, 5, 32], k=draw.randint(1, 4))
                own = name if action == 6 else draw.choice(names)
                case.tensors[own] = np.full(shape, draw.choice([1, 0, math.nan]), np.float32)
        use_gguf(case.write(folder / "model.gguf"))

    return attempt


def use_gguf(path):
    with umbel.load(path, threads=1, cache_memory="1MB") as model:
        model.generate("Once", max_tokens=2)


_ALL = vocabulary, merges, configs, batch_input, manifests, gguf_bytes, gguf_contents
TARGETS = {each.__name__: each for each in _ALL}


def survives(attempt, draw):
    """True if the case was read, False if it was refused in one line. Anything else is raised."""
    try:
        attempt(draw)
    except umbel.UmbelError as error:
        message = str(error)
    else:
        return True
    assert len(message.encode().splitlines()) == 1
    return False
