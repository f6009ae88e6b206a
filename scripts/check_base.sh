#!/usr/bin/env bash
# The main job, in an install of the given wheel that has nothing but Umbel's own dependencies.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
base=$(mktemp -d)
trap 'rm -rf "$base"' EXIT
"${PYTHON:-python3}" -m venv "$base"
"$base/bin/pip" install --quiet --disable-pip-version-check "$1"
cd "$base"
bin/python -c 'import importlib.util as u; assert not u.find_spec("torch")'
model=HuggingFaceTB/SmolLM2-135M-Instruct
bin/umbel info -m $model
bin/umbel generate -m $model --chat "What is the capital of France?" | grep Paris
bin/umbel generate -m $model "Once upon a time" -n 3 --max-tokens 24 | grep "=== Sample 3 ==="

# A tiny GGUF file: on its blocks, and through the gguf package.
PYTHONPATH=$root bin/python -c '
from tests.support.gguf_files import Type, llama
llama().write("tiny.gguf", Type.Q4_0)'
bin/umbel info -m tiny.gguf | grep "in q4_0"
bin/umbel generate -m tiny.gguf --chat "Hello" -n 2 --max-tokens 4 | grep -a "=== Sample 2 ==="
bin/umbel info -m tiny.gguf --dtype float32 | grep "in float32"
