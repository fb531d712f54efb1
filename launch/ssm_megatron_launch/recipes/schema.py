"""Every recipe key, with its type, default and meaning.

After a change, `python -m ssm_megatron_launch.recipes.reference` rewrites the reference and the JSON Schema.
"""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from ssm_megatron.apex import ApexOptions
from ssm_megatron.errors import SettingsError, UserError
from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.registry import BUILT_IN, LETTERS, layer_kind, layer_settings
from ssm_megatron.ops.backends import Backend, BackendName, NpuOptions
from ssm_megatron.parallel.layouts import LayoutName
from ssm_megatron.settings.keys import Section
from ssm_megatron.settings.layers import LayerName, LayerSections, with_layer_sections
from ssm_megatron.settings.locations import Locations
from ssm_megatron_launch.recipes.tokenizers import Tokenizer, load_tokenizer

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Fraction = Annotated[float, Field(ge=0, lt=1)]
Finite = Field(allow_inf_nan=False)


def _legend(quote: str = "") -> str:
    return ", ".join(f"{quote}{letter}{quote} ({name})" for letter, name in LETTERS.items())


def _spelled_out(layers: Any) -> Any:
    if not isinstance(layers, str):
        return layers
    if unknown := set(layers) - LETTERS.keys():
        raise ValueError(f"give a list of layers, or a pattern of {_legend()}; {min(unknown)!r} is not one of those")
    return [LETTERS[letter] for letter in layers]


class Prediction(Section):
    depth: PositiveInt = 1
    """How many tokens beyond the next are predicted. Each has layers of its own."""
    layers: tuple[LayerName, ...] = ()
    """Those layers, as a list or a pattern; by default the model's last mixer and the feed-forward layers after it.
    Each has the settings of the model's last layer of its kind, so it must be one of the model's kinds."""
    loss_weight: Annotated[PositiveFloat, Finite] = 0.1
    """The weight of the depths' mean loss, beside the next token's."""

    _expand_pattern = field_validator("layers", mode="before")(_spelled_out)


@with_layer_sections(BUILT_IN.values())
class Model(LayerSections):
    layers: tuple[LayerName, ...] = Field(
        min_length=1,
        description=(
            f"A list of layers, or a pattern of their letters: {_legend('`')}. "
            "Each layer has its own norm and residual. A list may also name the kinds that plug-ins add."
        ),
    )
    hidden_size: PositiveInt
    """Channels of the residual stream."""
    vocab_size: PositiveInt | None = None
    """Tokens that the model scores; by default the tokenizer's, rounded up to 128s. With `init_from`, rows that
    neither that model nor the tokenizer has are left out."""
    tie_embeddings: bool = True
    """The output layer shares the embedding."""
    init_std: Annotated[PositiveFloat, Finite] = 0.02
    """The initial standard deviation of embeddings and projections. Output projections divide it by the root of the
    number of layers."""
    norm_eps: Annotated[PositiveFloat, Finite] = 1e-5
    """The epsilon of the RMS norms before each layer and after the last."""
    norm_eps_outside: bool = False
    """Those norms divide by `rms + eps`, as Evo 2's do, and not by `sqrt(rms^2 + eps)`. They then run unfused."""
    norm_zero_centered: bool = False
    """Those norms, and attention's own, multiply by `1 + weight`, as Qwen3-Next's do. A mixer's own norms do not."""
    embedding_multiplier: Annotated[PositiveFloat, Finite] = 1.0
    """Scales the embeddings as they enter the model. A tied output layer does not see it."""
    residual_multiplier: Annotated[PositiveFloat, Finite] = 1.0
    """Scales each layer's output before it is added."""
    logits_divisor: Annotated[PositiveFloat, Finite] = 1.0
    """Divides the logits."""
    residual_in_fp32: bool = False
    """Keep the residual stream in float32 while the layers compute in 16 bits."""
    dropout: Fraction = 0.0
    """On the embedding and each layer's output. Its masks depend on the layout."""
    prediction: Prediction | None = None
    """Giving this section adds [multi-token prediction](models.md#predict-several-tokens) to training."""

    @property
    def kinds(self) -> list[LayerKind]:
        """Those that the model has, each once."""
        return [layer_kind(name) for name in dict.fromkeys(self.layers)]

    def layer_settings(self) -> list[Any]:
        return layer_settings(self.layers, self.settings_of)

    @property
    def prediction_layers(self) -> tuple[str, ...]:
        """Those of one depth."""
        if self.prediction is None:
            return ()
        mixers = (index for index, name in enumerate(self.layers) if not layer_kind(name).is_feed_forward)
        return self.prediction.layers or self.layers[max(mixers, default=0) :]

    def prediction_settings(self) -> list[list[Any]]:
        """Those of each depth's layers."""
        if self.prediction is None:
            return []
        last = dict(zip(self.layers, self.layer_settings(), strict=True))
        return [[last[name] for name in self.prediction_layers]] * self.prediction.depth

    def without_prediction(self) -> Self:
        """The model that gives the next token's logits."""
        return self.model_copy(update={"prediction": None})

    _expand_pattern = field_validator("layers", mode="before")(_spelled_out)

    @model_validator(mode="after")
    def _check_prediction(self) -> Self:
        if foreign := [name for name in self.prediction_layers if name not in self.layers]:
            kinds = ", ".join(dict.fromkeys(self.layers))
            raise ValueError(f"prediction: its layers must be of the model's own kinds ({kinds}), not {foreign[0]}")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for name in dict.fromkeys(self.layers):
            try:
                self.settings_of(name).check(self.hidden_size)
            except ValueError as error:
                raise ValueError(f"{name}: {error}, with model.hidden_size={self.hidden_size}") from None
        return self

    @model_validator(mode="after")
    def _drop_unused_plug_ins(self) -> Self:
        """A base may have left such a section, and what a run stores must not need a package that it does not use."""
        for name in self.plug_in_sections.keys() - self.layers:
            del self.plug_in_sections[name]
        return self


class Parallel(Section):
    tensor: PositiveInt = 1
    """TP ranks. Must divide each layer's heads or channels. It must divide Mamba-2's groups and attention's
    `kv_heads`, or be a multiple of them. An error lists the legal sizes."""
    context: PositiveInt = 1
    """CP ranks. The sequence length must be a multiple of twice this, or under `contiguous` of this."""
    pipeline: PositiveInt = 1
    """Pipeline stages. Must divide the layers."""
    data: PositiveInt = 1
    """Replicas. Must divide the micro-batches of a step. Under torchrun the number of ranks sets it, and a different
    value on the command line is an error."""
    sequence: bool = False
    """Sequence parallelism. TP must then divide a context rank's tokens."""
    context_layout: LayoutName = "zigzag"
    """Which tokens each context rank holds; see [context parallelism](long-context.md#choose-a-context-layout)."""
    timeout_seconds: Annotated[PositiveFloat, Finite] = 600.0
    """The longest wait for another rank before the job ends; see [clusters](clusters.md#when-a-node-fails)."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.context * self.pipeline * self.data


class Kernels(Section):
    backend: BackendName = "auto"
    """Which kernels run the operators; see [backends](devices.md#backends)."""
    deterministic: bool = False
    """Bit-identical runs on GPUs, at [some cost in speed](devices.md#backends)."""
    tuning: bool | str | None = None
    """Let each GPU [choose its Triton kernels](devices.md#tuning): true, false, or the path of choices to pin. By
    default `SSM_MEGATRON_TUNING` decides, and otherwise it is true."""
    transformer_engine: bool | None = None
    """Use Transformer Engine's linears and, in 16 bits and Megatron's own context layout, its attention; by default
    where it is present."""
    self_test: bool | None = None
    """Before training, check every operator and collective on each rank's device, as [`doctor`](devices.md)
    does; by default on an NPU."""
    npu: NpuOptions = NpuOptions()
    """The [Ascend switches](devices.md#ascend-npus)."""
    apex: ApexOptions = ApexOptions()
    """Which parts of [apex](devices.md#transformer-engine-and-apex) to use. By default each is used where it is
    present; true makes its absence an error."""

    @property
    def selection(self) -> Backend:
        """The backend with its switches, as layers take it. With none of them changed, the process's hold."""
        return Backend(self.backend, None if self.npu == NpuOptions() else self.npu)

    @model_validator(mode="after")
    def _check_switches(self) -> Self:
        if self.backend in ("torch", "reference") and self.npu != NpuOptions():
            raise ValueError(f"the npu switches are set, but the {self.backend} backend does not read them")
        if self.backend not in ("auto", "triton") and self.tuning not in (None, False, "off"):
            raise ValueError(f"tuning is set, but the {self.backend} backend has nothing to tune")
        return self


class Speed(Section):
    overlap_gather: bool | None = None
    """Gather the updated weights from the data- and context-parallel ranks during the next forward pass."""
    overlap_tensor: bool | None = None
    """Overlap the projections' products with their TP exchanges. Needs Transformer Engine, `parallel.sequence` and
    bf16."""
    fused_loss: bool | None = None
    """Compile the cross entropy with `torch.compile`, on a GPU."""
    fused_activation: bool | None = None
    """Compile `swiglu` and `relu2` with `torch.compile`, on a GPU."""
    grouped_gemm: bool | None = None
    """Multiply all of a layer's experts in one call. Needs Transformer Engine."""


class Source(Section):
    path: str = Field(min_length=1)
    """A raw file or a `.bin/.idx` prefix."""
    weight: Annotated[PositiveFloat, Finite] | None = None
    """Its share of the samples. Give a weight to every path or to none."""


class Data(Section):
    path: tuple[Source, ...] = Field(min_length=1)
    """Raw files or `.bin/.idx` prefixes: one, a list, or a list with weights; see [data](data.md)."""
    tokenizer: str = Field("bytes", min_length=1)
    """`bytes` is UTF-8 bytes, with 255 as the end of a document. Otherwise a `tokenizer.json`, its folder, or a Hugging
    Face name."""
    eod_token: str | None = None
    """The token that ends a document; by default `eos_token` in `tokenizer_config.json`, or else a usual name such as
    `</s>`."""
    bos_token: str | None = None
    """A token to put before each document. `init_from` brings that of a model which was trained with one."""
    split_special_tokens: bool = True
    """Encode a special token that a text spells out, such as `<|im_end|>`, as ordinary text. With false it is that
    one token."""
    format: Literal["auto", "text", "jsonl", "fasta", "fastq"] = "auto"
    """How raw files are read; by default [as their names and contents say](data.md#formats)."""
    text_key: str = "text"
    """The key of a JSONL line that holds its text."""
    sequence_length: PositiveInt
    """Tokens in a sample."""
    validation_fraction: Fraction = 0.1
    """The part held out, from the end. 0 turns validation off."""
    pack: bool = False
    """Reset the state at each document's end."""

    def load_tokenizer(self) -> Tokenizer:
        try:
            return load_tokenizer(self.tokenizer, self.eod_token, self.split_special_tokens, self.bos_token)
        except UserError as error:
            keys = [f"data.{key}" for key in ("tokenizer", "eod_token", "bos_token") if getattr(self, key) is not None]
            raise UserError(f"{' and '.join(keys)}: {error}") from None

    @field_validator("path", mode="before")
    @classmethod
    def _expand_sources(cls, value: Any) -> Any:
        """Takes one path, a list of paths or of {path, weight}, or Megatron's list of weight, path, weight, ..."""
        items = list(value) if isinstance(value, list | tuple) else [value]
        if items and len(items) % 2 == 0 and all(isinstance(item, int | float) for item in items[::2]):
            return [{"weight": weight, "path": path} for weight, path in zip(items[::2], items[1::2], strict=True)]
        return [item if isinstance(item, dict | Source) else {"path": item} for item in items]

    @field_validator("path")
    @classmethod
    def _check_weights(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("give a weight to every path or to none")
        return sources


class Training(Section):
    steps: PositiveInt
    """Optimizer steps in the whole run."""
    global_batch_size: PositiveInt
    """Sequences in a step. Gradients accumulate over its micro-batches."""
    micro_batch_size: PositiveInt = 1
    """Sequences that a replica runs at once."""
    lr: Annotated[PositiveFloat, Finite]
    """The peak learning rate of AdamW."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate's course after the warm-up."""
    final_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Where `cosine` and `linear` end, over `lr`."""
    warmup_fraction: Fraction = 0.05
    """The part of the steps that is warm-up. A run that is made longer keeps the warm-up that it had."""
    warmup_steps: NonNegativeInt | None = None
    """Replaces `warmup_fraction`."""
    weight_decay: Annotated[NonNegativeFloat, Finite] = 0.1
    """Not applied to norms, biases, `A_log`, `D`, `dt_bias`, or modal and implicit filters."""
    adam_betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's two decay rates."""
    adam_eps: Annotated[PositiveFloat, Finite] = 1e-8
    """AdamW's epsilon."""
    clip_norm: PositiveFloat = 1.0
    """The largest gradient norm. `.inf` turns clipping off."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Sets initial values, data order and dropout."""
    precision: Precision = "fp32"
    """`fp16` comes with dynamic loss scaling."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in backward."""
    validate_every: PositiveInt | None = None
    """Steps between validations. The last step always has one."""
    validation_samples: PositiveInt | None = None
    """Score only this many sequences, evenly spread; by default all."""
    log_every: PositiveInt = 10
    """Steps between plain lines of output."""
    max_skipped_steps: NonNegativeInt = 10
    """Steps in a row that may be skipped, for a loss or gradient that is not finite, before the run stops."""
    time_limit_minutes: Annotated[PositiveFloat, Finite] | None = None
    """After this long, save at the next step and exit with status 75."""

    @property
    def warmup(self) -> int:
        return int(self.warmup_fraction * self.steps) if self.warmup_steps is None else self.warmup_steps

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.warmup >= self.steps:
            raise ValueError(f"warmup_steps={self.warmup} must be below steps={self.steps}")
        return self


class Checkpoint(Section):
    every: PositiveInt | None = 1000
    """Steps between checkpoints, or `null`. The last step always has one."""
    keep: PositiveInt | None = 2
    """How many to keep, of those saved since this value last changed. `null` keeps all."""
    background: bool = False
    """Write each checkpoint while training goes on."""


class Wandb(Section):
    project: str = Field(min_length=1)
    """The project to log to."""
    entity: str | None = None
    """The user or team; by default the account's own."""
    name: str | None = None
    """The run's name; by default the run folder's."""


class Monitoring(Section):
    wandb: Wandb | None = None
    """Giving this section also logs the run to Weights & Biases."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Steps that torch's profiler traces on every rank, into the run's `profiles/`. One step needs no list."""
    peak_tflops: Annotated[PositiveFloat, Finite] | None = None
    """One device's peak in TFLOP/s, for utilisation; by default from a table of known GPUs, in 16 bits."""

    @field_validator("profile_steps", mode="before")
    @classmethod
    def _expand_steps(cls, steps: Any) -> Any:
        return () if steps is None else steps if isinstance(steps, list | tuple) else [steps]


class Recipe(Section):
    version: Literal[1] = 1
    """The recipe format."""
    output: str = Field(min_length=1)
    """The [run folder](reference/files.md#the-run-folder)."""
    init_from: str | None = Field(None, min_length=1)
    """A converted or trained model to [start from](using.md#continue-training), with a fresh optimizer. It brings its
    tokenizer and end token; another `data.tokenizer` brings its own end token."""
    model: Model
    """The layers and their sizes."""
    parallel: Parallel = Parallel()
    """How ranks share the work. A job has tensor x context x pipeline x data of them."""
    kernels: Kernels = Kernels()
    """Which code runs the model."""
    speed: Speed = Speed()
    """Megatron's [speed switches](devices.md#speed-switches). By default each is on where it is safe and its library
    is present; true makes anything else an error."""
    data: Data
    """The corpus and its tokens."""
    training: Training
    """The optimizer and its schedule."""
    checkpoint: Checkpoint = Checkpoint()
    """When [checkpoints](training.md#checkpoints) are saved."""
    monitoring: Monitoring = Monitoring()
    """What is [recorded](training.md#watch-a-run) beside the metrics."""

    _locations: Locations = PrivateAttr(Locations())

    def replaced(self, **sections: dict[str, Any]) -> Self:
        """A copy with other values for some keys of these sections. They are not checked."""
        update = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=update)

    @contextlib.contextmanager
    def citing(self) -> Iterator[None]:
        """A UserError that names keys leaves with the files and lines that set them."""
        try:
            yield
        except SettingsError:  # it has its location
            raise
        except UserError as error:
            if (cited := self._locations.cite(str(error))) == str(error):
                raise
            raise SettingsError(cited) from None

    @model_validator(mode="after")
    def _check_prediction_depth(self) -> Self:
        if (prediction := self.model.prediction) and prediction.depth >= (length := self.data.sequence_length):
            raise ValueError(f"model.prediction.depth={prediction.depth} must be below data.sequence_length={length}")
        return self

    @model_validator(mode="after")
    def _check_profile_steps(self) -> Self:
        if (last := max(self.monitoring.profile_steps, default=0)) > self.training.steps:
            raise ValueError(f"monitoring.profile_steps has step {last}, past training.steps={self.training.steps}")
        return self


class RecipeFile(Recipe):
    """The keys of one file, which may leave any of them to its base or to the command line."""

    base: str | None = None
    """A recipe to start from: a path, relative to this file, or the name of a shipped one."""
