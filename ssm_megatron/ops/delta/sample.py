from ssm_megatron.ops.delta.operator import delta_rule, delta_rule_update
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    shapes = {"v": (2, 32), "q": (1, 16), "k": (1, 16)}
    tokens = {name: draw(2, length, *shape) for name, shape in shapes.items()}
    tokens["beta"] = draw(2, length, 2).abs().clamp(max=2)
    found: dict[str, Problem] = {}
    for suffix, shape in {"": (2,), ", by channel": (2, 16)}.items():
        own = tokens | {"log_decay": -draw(2, length, *shape).abs() / 32}
        scan = SequenceProblem(delta_rule, own, {}, {"normalize_qk": True, "chunk_size": 64}, (2, 16, 32))
        found |= {
            f"delta_rule{suffix}": scan,
            f"delta_rule_update{suffix}": scan.step(delta_rule_update, normalize_qk=True),
        }
    return found
