from ssm_megatron.ops.conv.operator import causal_conv, conv_update
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    tokens, parameters = {"x": draw(2, length, 16)}, {"weight": draw(16, 4), "bias": draw(16)}
    narrow = SequenceProblem(causal_conv, tokens, parameters, {"activation": "silu"}, (3, 16))
    return {
        "causal_conv": narrow,
        "causal_conv, 40 taps": SequenceProblem(causal_conv, tokens, {"weight": draw(2, 40) / 8}, state=(39, 16)),
        "conv_update": narrow.step(conv_update, slice(1), activation="silu"),
    }
