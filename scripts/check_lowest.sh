#!/usr/bin/env bash
# The given wheel, at the lowest versions that pyproject.toml allows and that have wheels for this
# Python. Further arguments go to pytest, in place of the tests below.
set -euo pipefail

wheel=$1 && shift
tests=(
  tests/checkpoints/test_hub.py::test_a_model_downloads_once_and_then_needs_no_network
  tests/checkpoints/test_hub.py::test_a_cache_of_chosen_files_loads_and_says_what_it_lacks
  tests/checkpoints/test_local_files.py
  tests/jobs/test_reading.py
  tests/pytorch/test_live_modules.py
  tests/pytorch/test_live_tokenizers.py
  tests/pytorch/test_patch.py::test_a_streamer_hears_the_same
  tests/pytorch/test_patch.py::test_forced_tokens_and_a_model_of_no_known_family
  tests/pytorch/test_patch.py::test_padding_counts_as_a_repeat_just_where_it_does_in_transformers
  tests/pytorch/test_patch.py::test_peft_put_on_after_the_patch_and_its_switches
  tests/pytorch/test_patch.py::test_the_ways_to_give_inputs_and_settings
  tests/server/test_protocol.py
  tests/server/test_refusals.py::test_a_key_other_hosts_and_cors
)
lowest=$(mktemp -d)
trap 'rm -rf "$lowest"' EXIT
.venv/bin/python -m venv --without-pip "$lowest"
install=(.venv/bin/python -m uv pip install --quiet --python "$lowest" --only-binary :all:)
echo torch >"$lowest/excluded.txt"
"${install[@]}" --resolution lowest-direct --excludes "$lowest/excluded.txt" \
  --requirements pyproject.toml --extra serve --extra parquet --group training
"${install[@]}" --no-deps "$wheel"

# PyTorch is too large to install twice. It and the tests' tools come from .venv, last on the path.
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
{
  .venv/bin/python -c "$packages"
  # An older transformers imports this if it finds it, and .venv's needs a newer huggingface_hub.
  echo 'import sys; sys.modules["kernels"] = None'
} >"$("$lowest/bin/python" -c "$packages")/borrowed.pth"

model=HuggingFaceTB/SmolLM2-135M-Instruct
"$lowest/bin/python" -W error::UserWarning -m umbel generate -m $model \
  --chat "What is the capital of France?" | grep Paris
# A plugin of a newer package in .venv may be missing from the older one.
"$lowest/bin/python" -m pytest --quiet --disable-plugin-autoload "${@:-${tests[@]}}"
