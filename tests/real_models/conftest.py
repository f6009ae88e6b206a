import pytest

import umbel


@pytest.fixture(scope="module")
def gpt2():
    with umbel.load("openai-community/gpt2") as model:
        yield model


@pytest.fixture(scope="module")
def smol():
    with umbel.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        yield model
