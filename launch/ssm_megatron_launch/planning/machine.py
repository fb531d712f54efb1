"""The machine for which times are estimated."""

from typing import NamedTuple

BYTES_FOR_A_WEIGHT = 14  # a micro-batch reads it twice, writes its gradient, and adds that to one in float32


class Machine(NamedTuple):
    """Rates are those that one device keeps up, in a second. The defaults are a guess for nodes of H100s."""

    flops: float
    node_devices: int
    between_nodes: float  # bytes
    within_node: float = 200e9
    memory_rate: float = 3e12
    layer_seconds: float = 1e-3  # the least that the host takes to launch a layer's two passes

    @classmethod
    def of(cls, precision: str, tflops: float | None, node_devices: int | None, gigabytes: float | None) -> "Machine":
        return cls(1e12 * (tflops or (50 if precision == "fp32" else 400)), node_devices or 8, 1e9 * (gigabytes or 40))

    def neighbours(self, size: int, stride: int) -> int:
        """How many of a group of `size` ranks, `stride` apart, are in one node."""
        return max(1, min(size, self.node_devices // stride))

    def ring_seconds(self, sent: float, size: int, stride: int) -> float:
        """A ring leaves each node once, and its members there share that load between their links."""
        near = self.neighbours(size, stride)
        return sent / (self.within_node if near == size else min(self.within_node, near * self.between_nodes))

    def scattered_seconds(self, sent: float, size: int, stride: int) -> float:
        """For bytes that go evenly to all the others of a group."""
        far = (size - self.neighbours(size, stride)) / max(1, size - 1)
        return sent * max(far / self.between_nodes, (1 - far) / self.within_node)
