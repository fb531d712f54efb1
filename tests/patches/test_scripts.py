"""Scripts that know nothing of us, trained under the patches."""

import functools
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support.runs import command, stored_tensors
from support.scripts import EXAMPLES, assert_same_figures, figures, train

STOCK = "--ssm-set graft=false"
ROPE = "--position-embedding-type rope"
MINDSPEED = (
    "--mamba-expand 3 --mamba-d-conv 5 --mamba-chunk-size=16 --mamba-d-ssm 64 --use-fused-rmsnorm --use-fused-swiglu "
    "--context-parallel-algo mamba_cp_algo"
)
LETTERS = "--hybrid-override-pattern YS*Y --ssm-set hyena.filter=[short,modal]"
GPT = f"--gpt {ROPE} --ssm-set layers.0=hyena --ssm-set layers.1=mamba2 --ssm-set layers.3=mamba1"

one_rank = functools.cache(train)


@pytest.mark.slow
@pytest.mark.thorough
def test_run_under_torchrun_gives_one_ranks_loss(tmp_path):
    (tmp_path / "script.py").write_text(  # saving spawns a process, which imports the script again
        f"import sys\nimport mamba_ssm\nsys.path.append({str(EXAMPLES)!r})\n"
        "from pretrain_stock import main\nif __name__ == '__main__':\n    main()\n"
    )
    sizes = ["--tensor-model-parallel-size", 2, "--context-parallel-size", 2]
    result = command("run", tmp_path / "script.py", *sizes, "--save", tmp_path / "saved", torchrun=4)
    assert result.returncode == 0, result.stderr
    assert_same_figures(figures(result.stdout), one_rank())
    assert one_rank()[-1][0] < one_rank()[0][0] - 0.3


@pytest.mark.slow
def test_apply_at_the_top_of_a_script():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = "--hybrid-override-pattern MSYY --mamba-d-conv 3"
    log = subprocess.check_output([*launcher, EXAMPLES / "pretrain_with_apply.py", *flags.split()], text=True)
    assert_same_figures(figures(log), train(f"{flags} --ssm-config {EXAMPLES / 'graft.yaml'}"))


@pytest.mark.each_megatron
def test_spec_needs_no_graft_patch():
    found = train(f"{STOCK} --ssm-set drop_ins=never --spec ssm_megatron.mcore mamba_stack_spec", tp=2, cp=2)
    assert_same_figures(found, one_rank())


@pytest.mark.each_megatron
def test_spec_takes_the_patches_settings():
    assert_same_figures(train(f"{LETTERS} --spec ssm_megatron.mcore mamba_stack_spec"), one_rank(LETTERS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "more", "sizes"),
    [
        (f"{ROPE} {MINDSPEED}", "--sequence-parallel", {"tp": 2, "cp": 2}),
        (LETTERS, "--recompute-method uniform", {"tp": 2, "cp": 2}),
        (GPT, "--sequence-parallel", {"tp": 2, "cp": 2}),
        (GPT, "--ssm-set context_layout=contiguous", {"cp": 3}),
        ("--mamba-head-dim 32", "--recompute-method block", {"cp": 4}),  # two heads
    ],
    ids=["mindspeed", "letters", "gpt", "gpt-contiguous", "more-ranks-than-heads"],
)
@pytest.mark.each_megatron
def test_layouts_give_one_ranks_loss(flags, more, sizes):
    assert_same_figures(train(f"{flags} {more}", **sizes), one_rank(flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "present"),
    [
        (
            LETTERS,
            {"0.mixer.filter.weight": (32, 7), "1.mixer.A_log": (64, 16), "3.mixer.filter.residues": (32, 16)},
        ),
        (
            GPT,
            {
                "1.self_attention.in_proj.weight.dt": (4, 32),
                "1.self_attention.linear_qkv.layer_norm_weight": (32,),
                "2.self_attention.linear_qkv.weight": (96, 32),
                "3.self_attention.A_log": (64, 16),
            },
        ),
        (MINDSPEED, {"0.mixer.conv1d.weight.x": (64, 1, 5), "0.mixer.in_proj.weight.mlp_gate": (32, 32)}),
    ],
    ids=["letters", "gpt", "mindspeed"],
)
@pytest.mark.each_megatron
@pytest.mark.thorough("mindspeed")
def test_chosen_mixers_are_built_and_resume_in_another_layout(flags, present, tmp_path):
    first = train(f"{flags} --train-iters 3 --save {tmp_path}")
    stored = stored_tensors(tmp_path)
    assert {key: tuple(stored[f"decoder.layers.{key}"].shape) for key in present} == present
    assert_same_figures(first + train(f"{flags} --load {tmp_path}", tp=2, pp=2), one_rank(flags))


@pytest.mark.each_megatron
def test_mixed_types_resume_in_megatrons_default_format(tmp_path):
    flags = f"{LETTERS} --bf16 --dist-ckpt-optim-format dp_reshardable"
    assert train(f"{flags} --train-iters 3 --save {tmp_path}") + train(f"{flags} --load {tmp_path}") == train(flags)


@pytest.mark.skipif(not find_spec("megatron.training"), reason="only the newer wheels ship megatron.training")
@pytest.mark.each_megatron
def test_megatrons_own_training_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    flags = (
        "--hybrid-layer-pattern MS*Y --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec "
        "--hidden-size 32 --num-attention-heads 4 --mamba-state-dim 8 --mamba-head-dim 16 --mamba-num-groups 1 "
        "--seq-length 48 --max-position-embeddings 48 --micro-batch-size 2 --global-batch-size 2 --train-iters 4 "
        "--lr 3e-3 --normalization RMSNorm --position-embedding-type none --hidden-dropout 0 --attention-dropout 0 "
        "--tokenizer-type NullTokenizer --vocab-size 256 --mock-data --eval-iters 0 --eval-interval 9 --num-workers 0 "
        f"--log-interval 1 --use-cpu-initialization --no-gradient-accumulation-fusion {MINDSPEED}"
    )
    script = EXAMPLES.parent / "tests/support/pretrain_with_training.py"
    losses = [[loss for loss, _ in train(flags, script, **sizes)] for sizes in ({}, {"tp": 2, "cp": 2})]
    assert len(losses[0]) == 4
    assert_same_figures(*losses)


@pytest.mark.slow
def test_mistakes_exit_with_one_message(tmp_path):
    script = EXAMPLES / "pretrain_stock.py"
    for words, message in [
        (["absent.py"], "there is no script absent.py"),
        ([script, "--ssm-set", "mamba2.dt_limt=[0,1]"], "unknown key mamba2.dt_limt; did you mean mamba2.dt_limit"),
    ]:
        result = command("run", *words)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        assert message in result.stderr
