from ssm_megatron.ops.mamba3.interface import state_shape
from ssm_megatron.ops.mamba3.operator import mamba3, mamba3_update
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    """With two ranks, which reach all that one does."""
    shapes = {"x": (2, 2, 16), "z": (2, 2, 16), "B": (2, 1, 16), "C": (2, 1, 16), "angles": (4,)}
    tokens = {name: draw(2, length, *shape) for name, shape in shapes.items()}
    dt, rate, trapezoid = draw(3, 2, length, 2).abs().clamp(max=2)
    tokens |= {"dt": dt / 4, "A": -rate / 8, "trapezoid": trapezoid / 2}
    parameters = {"D": draw(2), "B_bias": draw(2, 2, 16), "C_bias": draw(2, 2, 16)}
    scan = SequenceProblem(mamba3, tokens, parameters, {"chunk_size": 64}, state_shape(shapes["x"], 16))
    return {"mamba3": scan, "mamba3_update": scan.step(mamba3_update)}
