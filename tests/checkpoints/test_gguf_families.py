"""Each architecture in a GGUF file, against the model of transformers that it was written from."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import umbel
from tests.support import oracle
from tests.support.gguf_files import Type, converted
from tests.support.gguf_models import MODELS, assert_packed
from tests.support.hub_models import assert_same, randomise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture(tmp_path, name):
    model = randomise(oracle.auto_class(MODELS[name]).from_config(MODELS[name])).eval()
    contents = converted(model, name.partition(",")[0])
    assert_same(umbel.load(contents.write(tmp_path / "model.gguf")), model)
    assert_packed(contents.write(tmp_path / "q8.gguf", Type.Q8_0))
