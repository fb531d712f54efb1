from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem, Step
from ssm_megatron.ops.ssd.operator import scan_update, ssd


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    shapes = {"x": (4, 16), "z": (4, 16), "dt": (4,), "B": (2, 16), "C": (2, 16)}
    tokens = {name: draw(2, length, *shape) for name, shape in shapes.items()}
    parameters = {"A": -0.1 * draw(4).exp(), "D": draw(4), "dt_bias": draw(4) - 2}
    scan = SequenceProblem(ssd, tokens, parameters, {"dt_softplus": True, "chunk_size": 64}, (4, 16, 16))
    # Mamba-1 has a step and a rate for each channel, which is another path through the kernels.
    mamba1 = Step(
        scan_update,
        {name: draw(2, 1, 16) for name in ("x", "z", "dt")} | {name: draw(2, 1, 8) for name in ("B", "C")},
        {"A": -0.1 * draw(1, 16, 8).exp(), "D": draw(1, 16), "dt_bias": draw(1, 16) - 2, "state": draw(3, 1, 16, 8)},
        {"dt_softplus": True},
    )
    return {"ssd": scan, "scan_update": scan.step(scan_update, dt_softplus=True), "scan_update, Mamba-1": mamba1}
