#!/usr/bin/env bash
# The main job, in an install of the given wheel that has nothing but Umbel's own dependencies.
set -euo pipefail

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
