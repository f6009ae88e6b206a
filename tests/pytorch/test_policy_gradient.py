"""The example of reinforcement learning, on a tiny model. The large tests run it as it stands."""

import re

from examples import policy_gradient


def test_the_reward_rises(llama_folder, monkeypatch, capsys):
    # A random model writes too few words for the example's own reward.
    monkeypatch.setattr(policy_gradient, "reward", lambda text: len(re.findall("[a-z]", text)))
    monkeypatch.setattr(policy_gradient, "RATE", 0.02)
    policy_gradient.main(str(llama_folder), "16")
    rewards = list(map(float, re.findall(r"reward (\S+),", capsys.readouterr().out)))
    assert sum(rewards[-4:]) > 1.25 * sum(rewards[:4]) > 0
