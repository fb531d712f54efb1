"""What callers of the originals rely on: module paths, signatures and refusals, and transformers as one of them."""

import importlib
import inspect
from functools import partial

import pytest
import torch
from torch import ones

from ssm_megatron.dropins import MODULES
from support.problems import assert_agree

MEMBERS = {name: member for members in MODULES.values() for name, member in members.items() if callable(member)}
SIGNATURES = {
    "causal_conv1d.causal_conv1d_interface.causal_conv1d_fn": "x, weight, bias=None, seq_idx=None, "
    "initial_states=None, return_final_states=False, final_states_out=None, activation=None",
    "causal_conv1d.causal_conv1d_interface.causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, "
    "cache_seqlens=None, conv_state_indices=None",
    "causal_conv1d.causal_conv1d_varlen.causal_conv1d_varlen_states": "x, cu_seqlens, state_len",
    "causal_conv1d.causal_conv1d_interface.causal_conv1d_ref": "x, weight, bias=None, initial_states=None, "
    "return_final_states=False, final_states_out=None, activation=None",
    "causal_conv1d.causal_conv1d_interface.causal_conv1d_update_ref": "x, conv_state, weight, bias=None, "
    "activation=None, cache_seqlens=None",
    "causal_conv1d.causal_conv1d_varlen.causal_conv1d_varlen_states_ref": "x, cu_seqlens, state_len",
    "causal_conv1d.cpp_functions.causal_conv1d_fwd_function": "x, weight, bias, seq_idx, initial_states, "
    "final_states_out, silu_activation",
    "causal_conv1d.cpp_functions.causal_conv1d_bwd_function": "x, weight, bias, dout, seq_idx, initial_states, "
    "dfinal_states, dx, return_dinitial_states, silu_activation",
    "causal_conv1d.cpp_functions.causal_conv1d_update_function": "x, conv_state, weight, bias, silu_activation, "
    "cache_seqlens, conv_state_indices",
    "mamba_ssm.ops.selective_scan_interface.selective_scan_fn": "u, delta, A, B, C, D=None, z=None, delta_bias=None, "
    "delta_softplus=False, return_last_state=False",
    "mamba_ssm.ops.triton.selective_state_update.selective_state_update": "state, x, dt, A, B, C, D=None, z=None, "
    "dt_bias=None, dt_softplus=False, state_batch_indices=None",
    "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined": "x, dt, A, B, C, chunk_size, D=None, z=None, "
    "dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, inf), "
    "return_final_states=False, return_varlen_states=False, state_dtype=None",
    "mamba_ssm.ops.triton.ssd_combined.mamba_split_conv1d_scan_combined": "zxbcdt, conv1d_weight, conv1d_bias, "
    "dt_bias, A, D, chunk_size, initial_states=None, seq_idx=None, dt_limit=(0.0, inf), return_final_states=False, "
    "activation='silu', rmsnorm_weight=None, rmsnorm_eps=1e-06, outproj_weight=None, outproj_bias=None, "
    "headdim=None, ngroups=1, norm_before_gate=True, state_dtype=None",
    "mamba_ssm.ops.triton.layernorm_gated.rmsnorm_fn": "x, weight, bias, z=None, eps=1e-06, group_size=None, "
    "norm_before_gate=True",
    "mamba_ssm.ops.triton.layernorm_gated.RMSNorm": "hidden_size, eps=1e-05, group_size=None, norm_before_gate=True, "
    "device=None, dtype=None",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    module, name = path.rsplit(".", 1)
    parameters = inspect.signature(MODULES[module][name]).parameters.values()
    assert ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters) == SIGNATURES[path]


def test_top_packages():
    conv = {name: MEMBERS[name] for name in ("causal_conv1d_fn", "causal_conv1d_update")}
    assert MODULES["causal_conv1d"] == {"__version__": "1.7.0", **conv}
    names = "selective_scan_fn", "mamba_inner_fn", "Mamba", "Mamba2", "MambaLMHeadModel"
    assert MODULES["mamba_ssm"] == {"__version__": "2.3.2.post1"} | {name: MEMBERS[name] for name in names}


conv = partial(MEMBERS["causal_conv1d_fn"], x=ones(2, 6, 5), weight=ones(6, 4))
update = partial(MEMBERS["causal_conv1d_update"], x=ones(2, 6), conv_state=ones(2, 6, 3), weight=ones(6, 4))
tails = partial(MEMBERS["causal_conv1d_varlen_states"], x=ones(5, 6), cu_seqlens=torch.tensor([0, 5]), state_len=3)
step = partial(MEMBERS["selective_state_update"], ones(3, 6, 4), ones(2, 6), ones(2, 6), -ones(6, 4), *ones(2, 2, 4))
selective = partial(MEMBERS["selective_scan_fn"], *ones(2, 2, 6, 5), A=-ones(6, 3), B=ones(2, 3, 5), C=ones(6, 3))
mixer = partial(MEMBERS["mamba_split_conv1d_scan_combined"], zxbcdt=ones(2, 5, 22), conv1d_weight=ones(14, 4))
mixer = partial(mixer, conv1d_bias=None, dt_bias=ones(2), A=-ones(2), D=ones(2, 3), chunk_size=4)


def scan(rows=1, **options):
    x, dt, B = ones(rows, 5, 2, 3), ones(rows, 5, 2), ones(rows, 5, 1, 4)
    return MEMBERS["mamba_chunk_scan_combined"](x, dt, -ones(2), B, B, 4, **options)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (conv, {"weight": ones(3, 4)}, r"weight must be \[C=6, W\]"),
        (conv, {"initial_states": ones(2, 6, 4)}, r"initial_states must be \[B=2, C=6, W-1=3\]"),
        (conv, {"final_states_out": ones(2, 6, 3)}, "only with return_final_states"),
        (conv, {"seq_idx": ones(1, 5).int()}, r"seq_idx must be \[B=2, L=5\]"),
        (conv, {"seq_idx": ones(2, 5)}, "seq_idx must be int32 or int64"),
        (update, {"conv_state": ones(2, 6, 2)}, "at least W-1=3"),
        (update, {"conv_state": ones(3, 6, 3)}, r"conv_state must be \[B=2"),
        (update, {"conv_state_indices": ones(2).bool()}, "slots must be int32 or int64"),
        (update, {"cache_seqlens": ones(1).int()}, r"positions must be int32 or int64 \[B=2\]"),
        (tails, {"cu_seqlens": ones(1, 2).int()}, r"cu_seqlens must be \[S\+1\]"),
        (tails, {"state_len": -1}, "must not be negative"),
        (step, {}, r"state must be \[S=2"),
        (step, {"state_batch_indices": ones(2, dtype=torch.int32, device="meta")}, "slots is on meta"),
        (scan, {"return_varlen_states": True}, "needs cu_seqlens"),
        (scan, {"cu_seqlens": torch.tensor([0, 2, 5])}, "tokens 0 to 2 a document, but seq_idx does not"),
        (scan, {"rows": 2, "cu_seqlens": torch.tensor([0, 5])}, "batch of 1"),
        (scan, {"state_dtype": torch.float64}, "state_dtype must be"),
        (scan, {"initial_states": ones(2, 2, 3, 4), "seq_idx": torch.tensor([[0, 0, 1, 1, 1]])}, r"must be \[B=1"),
        (mixer, {"D": ones(2)}, "headdim is needed"),
        (mixer, {"headdim": 4}, r"D must be \[H\] or \[H, P=4\]"),
        (mixer, {"ngroups": 3}, "ngroups=3 must divide H=2"),
        (mixer, {"conv1d_weight": ones(13, 4)}, r"6 \+ 2N rows, not 13"),
        (mixer, {"zxbcdt": ones(2, 5, 23)}, "must have 22 channels"),
        (mixer, {"zxbcdt": ones(2, 5, 20)}, "must have 22 channels"),
        (mixer, {"outproj_bias": ones(6)}, "needs outproj_weight"),
        (mixer, {"activation": "gelu"}, "activation must be"),
        (selective, {"B": ones(2, 5, 3)}, r"B must be \[B=2, N=3, L=5\]"),
        (selective, {"B": ones(2, 4, 3, 5)}, "G=4 must divide C=6"),
        (selective, {"A": ones(6, 3) * 1j}, "2L=10"),
        (selective, {"C": ones(6, 3) * 1j}, "must be complex if A is, and only then"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(**options)


@pytest.mark.parametrize("function", [conv, update])
def test_an_unknown_activation_raises_what_the_original_raises(function):
    with pytest.raises(NotImplementedError, match="gelu"):
        function(activation="gelu")


CONVOLUTIONS = {"causal_conv1d_fn": "causal_conv1d_fn", "causal_conv1d_update": "causal_conv1d_update"}
FAST_PATHS = {
    "Mamba": {
        "mamba_inner_fn": "mamba_inner_fn",
        "mamba_selective_scan": "selective_scan_fn",
        "mamba_selective_state_update": "selective_state_update",
    },
    "Mamba2": {
        "mamba2_chunk_scan": "mamba_chunk_scan_combined",
        "mamba2_selective_state_update": "selective_state_update",
        "mamba2_split_conv1d_scan_combined": "mamba_split_conv1d_scan_combined",
    },
}


def train_and_decode(model, tokens):
    logits = model.train()(tokens, use_cache=False).logits
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = dict(zip(names, torch.autograd.grad(logits.sin().sum(), parameters), strict=True)) | {"logits": logits}
    cache = None
    with torch.no_grad():
        for index, piece in enumerate(tokens.split([9, 1, 1], 1)):
            output = model.eval()(piece, cache=cache, use_cache=True)
            found[index], cache = output.logits, output.cache
    return found


@pytest.mark.parametrize("family", FAST_PATHS)
def test_transformers_fast_path_equals_its_torch_path(family, monkeypatch):
    """transformers sends only GPU tensors to the packages, so this puts the drop-ins behind its own names."""
    pytest.importorskip("transformers")
    modeling = importlib.import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1, "use_bias": True}
    if family == "Mamba2":
        sizes |= {"num_heads": 4, "head_dim": 4, "n_groups": 2, "chunk_size": 4}
    model = getattr(modeling, f"{family}ForCausalLM")(getattr(modeling, f"{family}Config")(**sizes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, -2 if "A_log" in name else 0, 0.5)
    tokens = torch.randint(16, (2, 11))
    expected, served = train_and_decode(model, tokens), set()

    def serve(name, *arguments, **options):
        served.add(name)
        known = inspect.signature(MEMBERS[name]).parameters  # transformers drops the others too
        return MEMBERS[name](*arguments, **{key: value for key, value in options.items() if key in known})

    replaced = CONVOLUTIONS | FAST_PATHS[family]
    for theirs, ours in replaced.items():
        monkeypatch.setattr(modeling, theirs, partial(serve, ours))
    assert_agree(train_and_decode(model, tokens), expected, 1e-4)
    assert served == set(replaced.values())
