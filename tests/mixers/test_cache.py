"""Mixers and attention on a `StateCache`, against their training forward in float64."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_megatron.mixers import HyenaConfig, Mamba2Config, ModalFilter, StateCache
from ssm_megatron.mixers.attention.cached import cached_attention
from ssm_megatron.mixers.cache import LayerCache
from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.parallel.context import locate_tokens
from support.mixers import VARIANTS, build, randomized
from support.problems import assert_agree
from support.targets import fast_targets

every_variant = pytest.mark.parametrize("name", VARIANTS)


def tokens_of(length, seed=0):
    return torch.randn(length, 16, generator=torch.Generator().manual_seed(seed))


def truth(config, hidden):
    return randomized(build(config, backend="reference")).double()(hidden.double())


def feed(mixer, cache, pieces):
    """`pieces` maps slots to their next tokens. Returns their outputs likewise."""
    lengths, device = [len(piece) for piece in pieces.values()], next(mixer.parameters()).device
    output = mixer(torch.cat(list(pieces.values())).to(device), cache=cache.batch(list(pieces), lengths))
    return dict(zip(pieces, output.cpu().split(lengths), strict=True))


def fed_in(mixer, hidden, sizes):
    cache = StateCache(2)
    return torch.cat([feed(mixer, cache, {1: piece})[1] for piece in hidden.split(sizes)]), cache


def entries(cache):
    snapshot = cache.snapshot()
    return {str(key[1]): entry.cpu() for key, entry in (snapshot.states | snapshot.histories).items()}


@fast_targets
@every_variant
def test_any_feeding_gives_the_same_outputs_and_cache(target, name):
    mixer, hidden = randomized(build(VARIANTS[name], backend=target.backend)).to(target.device), tokens_of(12)
    expected, caches = truth(VARIANTS[name], hidden), []
    slow = target == ("triton", "cpu")
    for sizes in ([12], [1, 1, 10]) if slow else ([12], [5, 7], [1, 2, 9], [1] * 12):
        output, cache = fed_in(mixer, hidden, sizes)
        assert_agree({"y": output}, {"y": expected}, 1e-4)
        caches.append(entries(cache))
        assert_agree(caches[-1], caches[0], 1e-4)


# Each call gives each of three sequences so many tokens, and names them in some order.
calls = st.lists(
    st.tuples(st.lists(st.sampled_from([0, 1, 1, 2, 9]), min_size=3, max_size=3), st.permutations(range(3))),
    min_size=1,
    max_size=5,
)


def run_calls(plan, sequences, call):
    cache, outputs, done = StateCache(5), [[], [], []], [0, 0, 0]
    for counts, order in plan:
        pieces = {2 * i: sequences[i][done[i] : done[i] + counts[i]] for i in order}
        if sum(counts):
            for slot, output in call(cache, pieces).items():
                outputs[slot // 2].append(output)
        done = [before + count for before, count in zip(done, counts, strict=True)]
    return [
        (torch.cat(own), whole[:count]) for own, whole, count in zip(outputs, sequences, done, strict=True) if count
    ]


@every_variant
@settings(max_examples=6)
@given(plan=calls)
def test_any_split_of_a_mixed_batch_gives_the_training_forward(name, plan):
    mixer, sequences = randomized(build(VARIANTS[name])), [tokens_of(45, seed) for seed in range(3)]
    for output, hidden in run_calls(plan, sequences, lambda cache, pieces: feed(mixer, cache, pieces)):
        assert_agree({"y": output}, {"y": truth(VARIANTS[name], hidden)}, 1e-4)


def _heads(tokens):
    return tokens.view(1, -1, 8, 2).split([4, 2, 2], 2)


@given(plan=calls)
def test_attention_keeps_its_keys_and_values(plan):
    def call(cache, pieces):
        lengths = [len(piece) for piece in pieces.values()]
        layer = LayerCache.of(cache.batch(list(pieces), lengths), 0)
        output = cached_attention(*_heads(torch.cat(list(pieces.values()))), layer, None, "auto")
        return dict(zip(pieces, output[0].split(lengths), strict=True))

    for output, tokens in run_calls(plan, [tokens_of(45, seed) for seed in range(3)], call):
        heads = _heads(tokens.double())
        assert_agree({"y": output}, {"y": causal_attention(*heads, locate_tokens(heads[0], None, None))[0]}, 1e-4)


@every_variant
def test_slots_are_freed_reordered_copied_and_restored(name):
    mixer, cache = randomized(build(VARIANTS[name])), StateCache(3)
    prompts, following = [tokens_of(length, length) for length in (3, 20, 7)], tokens_of(1)

    def assert_holds(cache, *histories):
        outputs = feed(mixer, cache, dict.fromkeys(range(len(histories)), following))
        for slot, history in enumerate(histories):
            expected = truth(VARIANTS[name], torch.cat([*history, following]))[-1:]
            assert_agree({"y": outputs[slot]}, {"y": expected}, 1e-4)

    feed(mixer, cache, dict(enumerate(prompts)))
    saved = cache.snapshot([2, 1])
    cache.reorder([2, 0, 0])
    assert_holds(cache, [prompts[2]], [prompts[0]], [prompts[0]])

    cache.free([1])
    for entry in itertools.chain(cache.states.values(), cache.histories.values()):
        entry[1] = torch.nan
    cache.copy([0], [2])
    assert_holds(cache, [prompts[2], following], [], [prompts[2], following])

    for restored in (cache, StateCache(2)):
        restored.restore(saved, [1, 0])
        assert_holds(restored, [prompts[1]], [prompts[2]])


@pytest.mark.parametrize("complex", [False, True])
def test_the_state_is_the_same_from_the_scan_the_fft_and_the_recurrence(complex):
    states = []
    for method, sizes in (("chunked", [150]), ("fft", [150]), ("chunked", [1] * 150)):
        config = HyenaConfig(modal=ModalFilter(modes=3, groups=4, complex=complex, method=method))
        states.append(entries(fed_in(randomized(build(config)), tokens_of(150), sizes)[1]))
        assert_agree(states[-1], states[0], 1e-4)


def test_dt_is_clamped_in_decoding_only_by_its_limit():
    free = Mamba2Config(state_size=4, head_dim=8)
    outputs = []
    for config in (free, dataclasses.replace(free, dt_limit=(0.2, 0.3))):
        outputs.append(fed_in(randomized(build(config)), tokens_of(6), [1] * 6)[0])
        assert_agree({"y": outputs[-1]}, {"y": truth(config, tokens_of(6))}, 1e-4)
    assert not torch.allclose(*outputs, atol=1e-3)


def test_rows_of_one_length_need_no_packing():
    mixer, cache = randomized(build(Mamba2Config(state_size=4, head_dim=8))), StateCache(2)
    hidden = tokens_of(10).view(5, 2, 16)
    outputs = [mixer(part, cache=cache.batch([1, 0], [len(part)] * 2)) for part in hidden.split([4, 1])]
    torch.testing.assert_close(torch.cat(outputs), mixer(hidden), rtol=1e-4, atol=1e-5)
    assert not outputs[0].requires_grad


def test_mistakes_are_named():
    mixer, cache = build(Mamba2Config(state_size=4, head_dim=8)), StateCache(2)
    for call, message in [
        (lambda: cache.batch([2], [1]), "no slot 2; this cache has slots 0 to 1"),
        (lambda: cache.batch([0, 0], [1, 1]), "a slot can take one sequence"),
        (lambda: cache.batch([0], [1, 1]), "one for each slot"),
        (lambda: cache.batch([0.5], [1]), "one row of integers"),
        (lambda: cache.free(torch.tensor([False, True])), "one row of integers"),
        (lambda: cache.reorder(1), "one row of integers"),
        (lambda: cache.restore(cache.snapshot(), [0]), "2 sequences cannot go into 1 slots"),
        (lambda: mixer(tokens_of(3), cache=StateCache(1).batch([0], [2])), r"lengths \[2\], but there are 1 rows of 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.lengths == [0, 0]
