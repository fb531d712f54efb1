"""How the nodes of a job find each other."""

import ipaddress
import math
import socket
from dataclasses import dataclass
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.run import parse_min_max_nnodes

from ssm_megatron_launch.errors import UserError

_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Nodes:
    """With a `node_rank` the rendezvous is torchrun's static one, and without it the elastic one."""

    ranks_each: int
    fewest: int = 1
    most: int = 1
    node_rank: int | None = None
    host: str = "127.0.0.1"
    port: int = 0  # any that is free
    job_id: str = "ssm-megatron"
    own_address: str | None = None
    restarts: int = 0

    @classmethod
    def parse(cls, count: str, node_rank: int | None, endpoint: str | None, **others: Any) -> "Nodes":
        """From the command line's words."""
        try:
            fewest, most = parse_min_max_nnodes(count)
        except (ValueError, RuntimeError):
            fewest = most = 0
        if not 0 < fewest <= most:
            raise UserError(f"--nnodes takes a number of nodes, or a range such as 2:4, not {count!r}")
        if node_rank is not None and fewest != most:
            raise UserError(f"--nnodes={count} needs the elastic rendezvous, which has no --node-rank")
        if node_rank is not None and node_rank >= most:
            raise UserError(f"--node-rank counts from 0, so {node_rank} is too large for --nnodes={count}")
        if node_rank is not None and others.get("own_address"):
            raise UserError("--local-addr is for the elastic rendezvous, which has no --node-rank")
        if not endpoint:
            if most > 1:
                raise UserError("several nodes need --rdzv-endpoint HOST[:PORT], where HOST is one of them")
            return cls(**others)
        try:
            host, port = parse_rendezvous_endpoint(endpoint, _DEFAULT_PORT)
        except ValueError:
            raise UserError(f"--rdzv-endpoint takes HOST or HOST:PORT, not {endpoint!r}") from None
        if port == 0:
            raise UserError("--rdzv-endpoint needs a port that the nodes know beforehand, not 0")
        return cls(fewest=fewest, most=most, node_rank=node_rank, host=host, port=port, **others)

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def rendezvous(self, timeout: float) -> RendezvousParameters:
        """The agent's supervisor ends a wait at `timeout`. torch's own limits are only kept out of its way."""
        beyond = math.ceil(3 * timeout)
        common = (self.endpoint, self.job_id, self.fewest, self.most)
        if self.node_rank is not None:
            return RendezvousParameters("static", *common, rank=self.node_rank, timeout=beyond)
        # Within the timeout a dead node must be struck off, and latecomers be waited for.
        beat = 5 if timeout >= 60 else 1
        address, is_host = self._locate()
        return RendezvousParameters(
            "c10d",
            *common,
            local_addr=self.own_address or address,
            is_host=is_host,
            join_timeout=beyond,
            read_timeout=beyond,
            last_call_timeout=math.ceil(min(30, timeout / 5)),
            keep_alive_interval=beat,
            keep_alive_max_attempt=max(3, int(min(30, timeout / 3) / beat)),
        )

    def _locate(self) -> tuple[str | None, bool | None]:
        """This node's address on the route to the host, and whether it is the host. None leaves that to torch.

        torch goes by the hostname, which misleads on a node with several networks.
        """
        try:
            family, _, _, _, target = socket.getaddrinfo(self.host, self.port or 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # sends nothing
                address = probe.getsockname()[0]
        except OSError:  # the host's name may not exist yet
            return None, None
        if ipaddress.ip_address(address).is_loopback:  # the name may mean more to other nodes
            return self.host, None
        return address, address == target[0]
