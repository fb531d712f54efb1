"""Two torchrun agents in network namespaces, started by the launch scripts. `python -m tests.soak nodes` does more."""

import os

import pytest

from soak._network import Network, obstacle
from soak.nodes import TwoNodes


@pytest.fixture
def network(tmp_path):
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Network(tmp_path) as network:
        yield network


@pytest.mark.slow
def test_a_killed_node_and_a_cut_link_lose_nothing(network, tmp_path):
    job = TwoNodes(network, tmp_path, steps=60, timeout=10)
    job.kill("kubernetes.sh", 1)  # which goes on as torchrun.sh
    agents = job.start_both("elastic.sh")
    job.cut_and_mend(agents)
    job.finish(agents)
    assert "".join(agent.output for agent in agents).count("Resuming from step") == 2
