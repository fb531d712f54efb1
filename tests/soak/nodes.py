"""Kills nodes and cuts the link of a two-node job. Each failure must end or restart it, and nothing may be lost."""

import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from ssm_megatron_launch.recipes.stored import saved_steps

from ._jobs import RECIPE, SMALL, assert_identical, run_job
from ._network import Network, obstacle, wait_until

EVERY = 5


class TwoNodes:
    """One run that is started again and again. Each method is an attempt, and returns the seconds that it measured."""

    def __init__(self, network, folder, steps, timeout):
        self.network, self.folder, self.steps = network, folder / "run", steps
        self.settings = [f"training.steps={steps}", f"checkpoint.every={EVERY}", "parallel.context=2"]
        self._arguments = [RECIPE, *SMALL, *self.settings, f"parallel.timeout_seconds={timeout}"]

    def start(self, script, node, **variables):
        arguments = [*self._arguments, f"output={self.folder}"]
        return self.network.start(node, script, arguments, JOB_COMPLETION_INDEX=node, **variables)

    def start_both(self, script, **variables):
        agents = [self.start(script, node, **variables) for node in (0, 1)]
        self.advance(agents)
        return agents

    def advance(self, agents):
        """Past a new checkpoint, so that the next attempt has both something to keep and something to do again."""
        before = self._saved()
        wait_until(lambda: self._saved() > before + EVERY and self._recorded() > self._saved(), agents)

    def kill(self, script, victim, silently=False, **variables):
        """The kernel of a killed node resets its connections. That of one which loses power does not."""
        agents = self.start_both(script, **variables)
        began = time.monotonic()
        if silently:
            self.network.cut()
        agents[victim].kill()
        self._expect([agents[1 - victim]], 1)
        self.network.mend()
        return time.monotonic() - began

    def cut(self, script, **variables):
        agents = self.start_both(script, **variables)
        began = time.monotonic()
        self.network.cut()
        self._expect(agents, 1)
        self.network.mend()
        return time.monotonic() - began

    def cut_and_mend(self, agents):
        """The agents outlast the cut, and start their ranks again."""
        began, restarts = time.monotonic(), agents[0].output.count("Restarting")
        self.network.cut()
        wait_until(lambda: agents[0].output.count("Restarting") > restarts, agents)
        self.network.mend()
        return time.monotonic() - began

    def replace(self, agents, script):
        began, resumes = time.monotonic(), agents[0].output.count("Resuming")
        agents[1].kill()
        agents[1] = self.start(script, 1)
        wait_until(lambda: "".join(agent.output for agent in agents).count("Resuming") > resumes, agents)
        return time.monotonic() - began

    def stop(self, agents, number):
        """A signal to one node's agent has every node save and exit."""
        began = time.monotonic()
        agents[1].signal(number)
        self._expect(agents, 75)
        assert self._saved() == self._recorded()
        return time.monotonic() - began

    def finish(self, agents):
        self._expect(agents, 0)
        run_job(reference := self.folder.with_name("reference"), self.settings)
        assert_identical(self.folder, reference)

    def _expect(self, agents, status):
        for agent in agents:
            assert agent.wait() == status, agent.output
            assert status != 1 or "error: " in agent.output, agent.output

    def _saved(self):
        return max(saved_steps(self.folder), default=0)

    def _recorded(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")
        return 0


def main(timeout: int = 10, steps: int = 200) -> None:
    if reason := obstacle():
        sys.exit(f"This scenario {reason}")

    def show(event, outcome, seconds):
        print(f"{event:<44} {outcome:<9} after {seconds:5.1f} s", flush=True)

    print(f"Two nodes of one rank each, CP2, parallel.timeout_seconds={timeout}")
    with tempfile.TemporaryDirectory() as name, Network(Path(name)) as network:
        job = TwoNodes(network, Path(name), steps, timeout)
        show("static: node 1 killed", "ended", job.kill("torchrun.sh", 1))
        show("static: node 0 killed", "ended", job.kill("kubernetes.sh", 0))
        show("static: node 1 loses power", "ended", job.kill("torchrun.sh", 1, silently=True))
        show("static: link cut", "ended", job.cut("torchrun.sh"))
        show("elastic, no restarts: link cut", "ended", job.cut("elastic.sh", MAX_RESTARTS=0))
        show("elastic: link cut for good", "ended", job.cut("elastic.sh"))

        agents = job.start_both("elastic.sh")
        show("elastic: link cut, then mended", "restarted", job.cut_and_mend(agents))
        job.advance(agents)
        show("elastic: node 1 killed, then replaced", "resumed", job.replace(agents, "elastic.sh"))
        job.advance(agents)
        show("elastic: SIGUSR1 to node 1", "saved", job.stop(agents, signal.SIGUSR1))

        agents = job.start_both("torchrun.sh", MAX_RESTARTS=1)
        show("static, one restart: link cut, then mended", "restarted", job.cut_and_mend(agents))
        job.finish(agents)
    print(f"All {steps} steps are recorded once. Losses, weights and moments equal an unbroken run's, bit for bit.")
