"""Which of a repository's files a tag stands for. test_hub.py downloads them."""

import pytest

import umbel
from umbel.checkpoints.hub_tags import choose, models_among

SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = [
    *(f"m-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "Q4_K", "UD-Q4_K_XL", "BF16", "IQ4_XS")),
    *("m.f16.gguf", "m-F16-Q5_0.gguf", "m_q4_0.gguf", "m-Q4_0_4_8.gguf", "Q3_K/m.gguf", "qwq.gguf"),
    *("m-mxfp4.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "m-Q2_K.gguf.json", "README.md", *SPLIT),
    *(
        "mmproj-F16.gguf",
        "m.mmproj-Q8_0.gguf",
        "mtp-m-Q4_K_M.gguf",
        "imatrix.gguf",
        "mmproj-F32.gguf",
    ),
]


def chosen(tag, files=FILES):
    models = models_among(files)
    return models[choose(models, tag, "acme/m")]


@pytest.mark.parametrize(
    ("tags", "files"),
    [
        ("Q4_K_M q4_k_m m-q4_k_m.gguf m-Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("UD-Q4_K_XL Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("bf16", ["m-BF16.gguf"]),
        ("Q5_0", ["m-F16-Q5_0.gguf"]),
        ("Q4_0", ["m_q4_0.gguf"]),
        ("Q3_K Q3_K/m.gguf m.gguf", ["Q3_K/m.gguf"]),
        ("MXFP4", ["m-mxfp4.gguf"]),
        ("qwq.gguf", ["qwq.gguf"]),
        (f"Q8_0 m-Q8_0.gguf {SPLIT[1]} m-Q8_0-00001-of-00002.gguf", SPLIT),
    ],
)
def test_tags(tags, files):
    for tag in tags.split():
        assert chosen(tag) == files


@pytest.mark.parametrize("tag", ["Q4_XS", "Q4", "F32", "Q2_K", "", ".*", "mmproj-F16.gguf"])
def test_an_unknown_tag_lists_names_that_work(tag):
    with pytest.raises(umbel.CheckpointError, match="no GGUF file for") as caught:
        chosen(tag)
    names = str(caught.value).partition("It has ")[2].removesuffix(".").split(", ")
    assert sorted(map(chosen, names)) == sorted(models_among(FILES).values())


def test_a_tag_that_says_too_little():
    with pytest.raises(umbel.CheckpointError, match=r"a-Q6_K\.gguf, b-Q6_K\.gguf"):
        chosen("Q6_K")
    with pytest.raises(umbel.CheckpointError, match="no GGUF model"):
        chosen("Q4_K_M", ["model.safetensors"])
