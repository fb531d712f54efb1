from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem
from ssm_megatron.ops.selective.operator import selective_scan


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    tokens = {name: draw(2, length, size) for name, size in {"x": 16, "z": 16, "dt": 16, "B": 8, "C": 8}.items()}
    parameters = {"A": -0.1 * draw(16, 8).exp(), "D": draw(16), "dt_bias": draw(16) - 2}
    return {"selective_scan": SequenceProblem(selective_scan, tokens, parameters, {"dt_softplus": True}, (16, 8))}
