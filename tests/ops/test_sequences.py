"""Conformance: what holds for every sequence operator on every backend."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.problems import (
    SEQUENCE_PROBLEMS,
    TOLERANCE,
    assert_agree,
    assert_values,
    boundaries,
    unit_conv,
    unit_scan,
)
from support.targets import every_dtype, every_target, fast_targets

every_operator = pytest.mark.parametrize("make", SEQUENCE_PROBLEMS.values(), ids=SEQUENCE_PROBLEMS)


def call(problem, target, tokens=slice(None), rows=slice(None), **changes):
    arguments = {name: t[rows, tokens] for name, t in problem.tokens.items()} | problem.shared | problem.options
    arguments = {name: v.to(target.device) if torch.is_tensor(v) else v for name, v in (arguments | changes).items()}
    y, leaving = problem.operator(**arguments, backend=target.backend)
    return {"y": y.cpu(), "leaving": leaving.cpu()}


@pytest.mark.slow
@every_target
@every_operator
@every_dtype
@pytest.mark.parametrize("everything", [True, False], ids=["every-option", "bare"])
@pytest.mark.thorough("bare-torch.*float16-*-triton", "bare-*float16-mamba3-*", "*-mamba3-reference", "*-mamba3-npu")
def test_matches_float64(target, make, dtype, everything):
    make(1 if everything else 2, 70 if dtype == torch.float16 else 150, states=everything, extras=everything).check(
        target, dtype
    )


@fast_targets
@every_operator
@pytest.mark.parametrize("length", [20, 135])
@pytest.mark.thorough("135-mamba3-*")
def test_either_state_alone(target, make, length):
    problem = make(1, length)
    problem.with_options(return_state=False).check(target)
    del problem.shared["state"]
    problem.check(target)


@every_target
@every_operator
def test_each_document_gives_what_it_gives_alone(target, make):
    lengths = [1, 1, 2, 0, 64, 65, 0]
    problem = make(documents=lengths).rounded(torch.float32)
    packed = problem.check(target)
    edges = boundaries(lengths).tolist()
    for index in range(len(lengths)):
        tokens, state = slice(*edges[index : index + 2]), problem.shared["state"][index : index + 1]
        alone = call(problem, target, tokens, cu_seqlens=None, state=state)
        assert_agree({"y": packed["y"][:, tokens], "leaving": packed["leaving"][index : index + 1]}, alone, 1e-5)


@every_target
def test_nothing_leaks_between_documents(target):
    ones, options = torch.ones(1, 5, device=target.device), {"cu_seqlens": [0, 3, 5], "backend": target.backend}
    assert_values(unit_scan(ones, **options)[0], [1, 1.5, 1.75, 1, 1.5])
    assert_values(unit_conv(ones, **options)[0], [1, 2, 3, 1, 2])


@fast_targets
@every_operator
def test_a_documents_nan_stays_in_it(target, make):
    problem = make(documents=[70, 9, 70]).rounded(torch.float32)
    clean = call(problem, target)
    problem.tokens[problem.main][0, 70:79] = problem.shared["state"][1] = torch.nan
    dirty = call(problem, target)
    for tokens in (slice(0, 70), slice(79, None)):
        assert torch.equal(dirty["y"][:, tokens], clean["y"][:, tokens])
    assert torch.equal(dirty["leaving"][::2], clean["leaving"][::2])


@every_target
def test_padding_leaves_the_state_alone(target):
    state, mask = torch.full((1, 1, 1, 1), 8.0, device=target.device), torch.zeros(1, 3, dtype=torch.bool)
    x = torch.ones(1, 3, device=target.device)
    y, leaving = unit_scan(x, state=state, mask=mask, return_state=True, backend=target.backend)
    assert_values(y, [0, 0, 0])
    assert_values(leaving, [8])


@every_target
@every_operator
def test_padded_prompts_equal_their_solo_runs(target, make):
    kept = [slice(0, 2), slice(7, 9), slice(2, 9), slice(1, 8), slice(0, 0)]
    problem, mask = make(rows=len(kept), length=9).rounded(torch.float32), torch.zeros(len(kept), 9, dtype=torch.bool)
    for row, tokens in enumerate(kept):
        mask[row, tokens] = True
    for tensor in problem.tokens.values():
        tensor[~mask] = torch.nan
    padded = problem.with_options(mask=mask).check(target)
    for name in ("y", *(f"d_{name}" for name in problem.tokens)):
        assert not padded[name][~mask].any()
    for row, tokens in enumerate(kept):
        rows = slice(row, row + 1)
        alone = call(problem, target, tokens, rows, state=problem.shared["state"][rows])
        assert_agree({"y": padded["y"][rows, tokens], "leaving": padded["leaving"][rows]}, alone, 1e-5)


@every_target
@every_operator
@pytest.mark.parametrize("pieces", [[5, 7], [1, 2, 9], [1] * 12, [0, 12, 0]], ids=str)
@pytest.mark.thorough("*1?-mamba3-triton", "*7?-mamba3-triton")
def test_feeding_in_pieces_equals_one_call(target, make, pieces):
    problem = make(length=12).rounded(torch.float32)
    state, outputs, edges = problem.shared["state"], [], boundaries(pieces).tolist()
    for index in range(len(pieces)):
        piece = call(problem, target, slice(*edges[index : index + 2]), state=state)
        state = piece["leaving"]
        outputs.append(piece["y"])
    assert_agree({"y": torch.cat(outputs, 1), "leaving": state}, call(problem, target), 1e-5)


@fast_targets
@every_operator
def test_no_tokens(target, make):
    make(length=0).check(target)


STRIDES = {
    "length-first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1) if t.dim() > 1 else t,
    "reversed": lambda t: t.permute(*reversed(range(t.dim()))).contiguous().permute(*reversed(range(t.dim()))),
    "every-other": lambda t: torch.stack([t, torch.full_like(t, torch.nan)], -1)[..., 0],
    "among-nans": lambda t: torch.nn.functional.pad(t, (3, 2) * t.dim(), value=torch.nan)[(slice(3, -2),) * t.dim()],
    "expanded": lambda t: t[:1].expand_as(t),
}


@fast_targets
@every_operator
@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
def test_any_strides(target, make, restride):
    problem = make(length=9, seed=1).rounded(torch.float32)
    tokens, shared = (
        {k: restride(t.to(target.device)) for k, t in d.items()} for d in (problem.tokens, problem.shared)
    )
    compact = replace(problem, tokens={k: t.cpu() for k, t in tokens.items()})
    compact.shared = {k: t.cpu() for k, t in shared.items()}
    assert_agree(replace(problem, tokens=tokens, shared=shared).solve(*target), compact.truth(), 1e-4)


@pytest.mark.slow
@fast_targets
@every_operator
@pytest.mark.thorough("*-triton")
@given(data=st.data())
def test_random_packing_and_padding(target, make, data):
    lengths = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    switches = {name: data.draw(st.booleans()) for name in ("states", "extras")}
    problem = make(documents=lengths, seed=data.draw(st.integers(0, 99)), **switches)
    if data.draw(st.booleans()):
        kept = [sorted(data.draw(st.integers(0, length)) for _ in range(2)) for length in lengths]
        mask = [start <= t < end for length, (start, end) in zip(lengths, kept, strict=True) for t in range(length)]
        problem = problem.with_options(mask=torch.tensor([mask], dtype=torch.bool))
    problem.check(target)


@fast_targets
@every_operator
def test_autocast_changes_nothing(target, make):
    problem = make().rounded(torch.float32)
    with torch.autocast(target.device, dtype=torch.bfloat16):
        found = problem.solve(*target)
    assert_agree(found, problem.truth(), TOLERANCE[torch.float32])


@fast_targets
@every_operator
@pytest.mark.thorough("mamba3-triton")
def test_training_after_inference_mode(target, make):
    problem = make(documents=[3, 31, 7]).rounded(torch.float32)
    with torch.inference_mode():
        call(problem, target)
    problem.check(target)


@fast_targets
@every_operator
@pytest.mark.thorough("mamba3-triton")
def test_results_can_be_changed_in_place(target, make):
    problem = make(length=5).rounded(torch.float32)
    x = STRIDES["length-first"](problem.tokens[problem.main]).to(target.device).requires_grad_()
    results = call(problem, target, **{problem.main: x})
    (expected,) = torch.autograd.grad(sum(t.sum() for t in results.values()), x)
    (doubled,) = torch.autograd.grad(
        sum(t.mul_(2).sum() for t in call(problem, target, **{problem.main: x}).values()), x
    )
    assert_agree({"dx": doubled}, {"dx": 2 * expected}, 1e-5)


@every_operator
def test_torch_backend_in_float64(make):
    make(documents=[70, 0, 3, 130]).check(("torch", "cpu"), torch.float64)


@every_operator
def test_reference_gradients_match_finite_differences(make):
    problem = make(documents=[2, 0, 3])
    names, tensors = zip(*(problem.tokens | problem.shared).items(), strict=True)

    def function(*values):
        return problem.operator(**dict(zip(names, values, strict=True)), **problem.options, backend="reference")

    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in tensors], fast_mode=True)
