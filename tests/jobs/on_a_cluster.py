"""Run by test_ray.py, in its network namespace: starts a Ray, and uses it as a cluster."""

import pickle
import subprocess
import sys
from pathlib import Path

from umbel.jobs.ray_session import ray_session

model, *command = sys.argv[1:]
with ray_session(None, 3):
    import ray

    from umbel.jobs import Predictor

    address = ray.get_runtime_context().gcs_address
    client = subprocess.run([*command, "--ray-address", f"ray://{address}"], capture_output=True)
    assert (client.returncode, b"a node of the cluster" in client.stderr) == (2, True)
    subprocess.run([*command, "--ray-address", address, "--cpus-per-worker", "2"], check=True)

    rows = [
        {"row": n, "text": f"{n}", "messages": [{"role": "user", "content": f"Once {n}"}]}
        for n in range(9)
    ]
    answered = ray.data.from_items(rows, override_num_blocks=3).map_batches(
        Predictor,
        fn_constructor_kwargs={"model": model, "seed": 1, "n": 2, "max_tokens": 4},
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=4,
        num_cpus=1,
    )
    Path("pipeline.pickle").write_bytes(pickle.dumps(answered.take_all()))
