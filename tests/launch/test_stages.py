"""Where pipelines are cut, and which expert and pipeline layouts are refused."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.stages import balanced_depths, layer_costs, micro_batch_group, stage_layers
from support.runs import layout


def busiest(costs, depths, ranks):
    stages = [sum(costs[slice(*pair)]) for pair in itertools.pairwise([0, *itertools.accumulate(depths)])]
    return max(sum(stages[rank::ranks]) for rank in range(ranks))


def every_cut(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield [end - start for start, end in itertools.pairwise([0, *cuts, layers])]


def depths_of(name, *overrides):
    return [len(layers) for layers in stage_layers(load_recipe(name, overrides))]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 40).map(float), min_size=6, max_size=10).map(tuple), st.integers(2, 6))
def test_no_cut_has_a_cheaper_costliest_stage(costs, ranks):
    depths = balanced_depths(costs, ranks)
    assert len(depths) == ranks and sum(depths) == len(costs) and min(depths) > 0
    assert busiest(costs, depths, ranks) == min(busiest(costs, own, ranks) for own in every_cut(len(costs), ranks))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 40).map(float), min_size=6, max_size=20).map(tuple), st.integers(2, 3))
def test_virtual_stages_never_burden_a_rank_more_than_even_ones_would(costs, ranks):
    depths = balanced_depths(costs, ranks, 2)
    assert len(depths) == 2 * ranks and sum(depths) == len(costs) and min(depths) > 0
    assert busiest(costs, depths, ranks) <= busiest(costs, balanced_depths(costs, 2 * ranks), ranks)


def test_the_rank_with_the_output_layer_gets_its_other_stages_light():
    costs = (1.0,) * 11 + (9.0,)
    assert balanced_depths(costs, 2, 2)[1::2] == (1, 1)


def test_the_last_stage_makes_room_for_the_output_layer_and_prediction():
    deep = ["model.layers=" + "M" * 12, "parallel.pipeline=3"]
    assert depths_of("tiny-mamba2", *deep) == [4, 4, 4]
    assert depths_of("tiny-mamba2", *deep, "model.vocab_size=2560") == [5, 5, 2]
    assert depths_of("tiny-mamba2", *deep, "model.prediction.depth=2") == [5, 5, 2]
    assert depths_of("tiny-mamba2", *deep, "parallel.stage_layers=[1, 9, 2]") == [1, 9, 2]


def test_the_cut_follows_attention_as_sequences_grow():
    hybrid = ["model.layers=*MMMMM", "parallel.pipeline=2"]
    assert depths_of("tiny-mamba2", *hybrid) == [3, 3]
    assert depths_of("tiny-mamba2", *hybrid, "data.sequence_length=8192") == [1, 5]


def test_a_published_shape_is_cut_better_than_by_count():
    recipe = load_recipe("nemotron-h-8b", ["parallel.pipeline=4"], needs_data=False)
    costs, depths = layer_costs(recipe), [len(layers) for layers in stage_layers(recipe)]
    assert busiest(costs, depths, 4) < 1.05 * sum(costs) / 4 < 1.1 * sum(costs) / 4 < busiest(costs, [13] * 4, 4)


@pytest.mark.parametrize(("count", "group"), [(3, 3), (4, 4), (5, 5), (6, 3), (7, 4), (11, 4), (12, 3)])
def test_every_group_of_micro_batches_fills_the_pipeline(count, group):
    sizes = [*layout(pipeline=3, virtual_pipeline=2), f"training.global_batch_size={4 * count}"]
    assert micro_batch_group(load_recipe("tiny-mamba2", ["model.layers=MMMMMM", *sizes])) == group


@pytest.mark.parametrize(
    ("sizes", "split", "copies"),
    [
        (layout(tensor=2, data=2), 2, 2),
        (layout(tensor=2, data=2, expert=2), 2, 1),
        (layout(tensor=4, expert=2), 2, 1),
        (layout(tensor=2, context=3, expert=2), 1, 3),
        (layout(context=4, pipeline=2, expert=2), 1, 2),
    ],
)
def test_experts_stay_split_by_tp_while_there_are_ranks_for_it(sizes, split, copies):
    parallel = load_recipe("tiny-moe", sizes).parallel
    assert (parallel.expert_tensor, parallel.expert_data) == (split, copies)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (layout(expert=2), "it adds no ranks, so it must divide tensor x context x data, which is 1"),
        (layout(expert=2, pipeline=2), "it must divide tensor x context x data, which is 1"),
        (layout(expert=3, context=3), "it must divide the 4 experts. Legal sizes: 1"),
        ([*layout(expert=2, data=2), "model.layers=MM"], "the model has no moe layer"),
        (layout(expert=2, tensor=2, sequence=False), "needs parallel.sequence"),
        (layout(expert=0), "parallel.expert"),
        (layout(pipeline=5), "each stage needs one of the 4 layers. Legal sizes: 1, 2, 3, 4"),
        (layout(virtual_pipeline=2), "it needs parallel.pipeline above 1"),
        (layout(virtual_pipeline=3, pipeline=2), "each of the 2 x 3 stages needs one of the 4 layers"),
        (layout(virtual_pipeline=2, pipeline=2, data=2), "a micro-batch for each of the 2 pipeline ranks, and has 1"),
        (layout(pipeline=2, virtual_pipeline=2, stage_layers=[2, 2]), "a number for each of the 4 stages"),
        (layout(pipeline=2, stage_layers=[2, 3]), "it must add up to the 4 layers"),
        (layout(pipeline=2, stage_layers=[4, 0]), "parallel.stage_layers"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_reason(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe("tiny-moe", overrides)


def test_a_jobs_ranks_can_be_expert_ranks():
    assert load_recipe("tiny-moe", layout(expert=2), world_size=2).parallel.data == 2
