"""Each option of a conversion, defined once. A job takes some of these groups, and `Conversion` has them all."""

import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.options import Folder, Force, IterationOption, JobOptions, ModelName, Size, Texts, flag
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.weights.adapter_config import LoraChoice
from ckptjobs.models import families
from ckptjobs.models.family import Family
from ckptjobs.models.quantization.registry import LIKE_ORIGIN, scheme_name
from ckptjobs.trainers.megatron import flags
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.megatron.interleaving import GluRows
from ckptjobs.trainers.trainer import Selection

_LIKE_MEGATRONS = {"tokenizer", "model_type", "format", "to"}
"""Megatron has many flags that are nearly these of ours."""
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _dtype_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def _joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


DTypeName = Annotated[Literal["bfloat16", "float16", "float32", "origin"], BeforeValidator(_dtype_name)]


class Everyday(JobOptions):
    iteration: IterationOption | None = None
    """Which iteration of a run to take, or the Trainer's `best` or `final` model. The default is the one that the
    run's tracker names, else the newest finished one."""
    force: Force = False
    """Replace the output, once the new one is whole."""


class WithoutOrigin(JobOptions):
    origin_hf_dir: ModelName | None = None
    """Not needed by this job. It is taken so that one script, or a manifest's `defaults`, can serve every job."""

    def mention_unused_origin(self) -> None:
        if self.origin_hf_dir:
            log.info("this job needs no origin, so %s is not read", self.origin_hf_dir)


class WithOrigin(Everyday):
    """Of a job that reads a model under Hugging Face's names."""

    allow_origin_mismatch: bool = False
    """Go on with the origin's config, although the run was trained with another. The receipt lists the differences."""
    allow_unchecked: bool = False
    """Go on where transformers cannot build the model, and so cannot make a check that the job needs."""
    leave_behind: Texts = ()
    """Ignore the weight files beside the model that match this shell pattern, such as a value head. Repeatable."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""


class FromHuggingFace(WithOrigin):
    reads_a_model = True

    input_dir: Folder
    """The Hugging Face folder."""
    origin_hf_dir: ModelName | None = None
    """The model whose config describes the input. The default is the input's own."""


class Exporting(WithOrigin):
    """Of a job that can write a Hugging Face folder."""

    dtype: DTypeName | None = None
    """Cast to bfloat16, float16 or float32, or with `origin` to each tensor's dtype there. By default, no cast."""
    fill_from_origin: Texts = ()
    """Take from the origin the tensors that the checkpoint lacks and that match this shell pattern. Repeatable."""
    drop: Texts = ()
    """Leave out the tensors, of the checkpoint or the origin, that match this shell pattern. Repeatable."""
    allow_missing_weights: bool = False
    """Let --drop leave out weights that the config calls for. transformers then initialises them at random."""
    tokenizer: Folder | None = None
    """The folder of the tokenizer to write. The default is the one that the run saved, or else the origin's."""
    vocab_size: PositiveInt | None = None
    """Keep this many rows of the vocabulary, and say so in the config. The default is what the run's config, tokenizer
    or Megatron args account for, or else the origin's."""
    carry: Texts = ()
    """Copy the weight files beside the model that match this shell pattern. Repeatable."""
    max_shard_size: Size = 5_000_000_000
    """The most bytes of tensors in one safetensors file, such as 2GB or 500MiB."""
    quantize: Annotated[str, AfterValidator(scheme_name)] | None = None
    """Quantise the language model's linear layers: fp8, fp8-dynamic, fp8-block, w8a16, w4a16, nvfp4a16 or mxfp4a16.
    With `origin`, quantise what the origin has quantised, in its format."""
    quantize_like_origin: bool = False
    """The same as --quantize origin."""
    keep_precision: Texts = ()
    """With --quantize, also leave unquantised the modules or weights that match this shell pattern. Repeatable."""

    @property
    def scheme(self) -> str | None:
        return LIKE_ORIGIN if self.quantize_like_origin else self.quantize

    @model_validator(mode="after")
    def _has_one_scheme(self) -> Self:
        if self.quantize not in (None, self.scheme):
            raise Refusal("--quantize", "--quantize-like-origin chooses a scheme too", "Give one of them.")
        if self.keep_precision and not self.scheme:
            raise Refusal("--keep-precision", "nothing is being quantised", "Pass --quantize, or leave this out.")
        if self.quantize and getattr(self, "lora", None) == "adapter":
            raise Refusal("--quantize", "an adapter cannot be quantised", "Pass --lora merge, or leave this out.")
        return self


class FromStateDict(JobOptions):
    """Of a job whose input has transformers' own names."""

    prefix: str | None = None
    """What the model's names begin with in the checkpoint. The default is the prefix that matches the origin."""
    ema: str | None = None
    """Take this of torchtitan's moving averages in place of the weights, such as decay_0p999."""
    lora: Literal["adapter", "merge"] | None = None
    """Write LoRA weights as an `adapter` that peft loads, or `merge` them. The default refuses them."""
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """LoRA's alpha, for a scale of alpha / rank, where no adapter_config.json is beside the checkpoint."""
    lora_config: Folder | None = None
    """The trainer's adapter_config.json. Needed for rsLoRA and for alphas that differ by module."""

    def lora_choice(self) -> LoraChoice:
        return LoraChoice(self.lora, self.lora_alpha, self.lora_config)


class FromDeepSpeed(Everyday):
    tag: Annotated[str, Field(min_length=1)] | None = None
    """Which of DeepSpeed's tags to take, by its name. The default is the one that `latest` names."""


class WithFamily(JobOptions):
    family: Folder | None = None
    """A YAML file that describes a Megatron model family of your own. `ckptjobs families NAME` prints one of ours."""

    def own_family(self) -> Family | None:
        return families.from_file(self.family) if self.family else None


class FromMegatron(WithFamily):
    model_type: str | None = None
    """For a run without an origin: the model type to write. The default is the plainest that fits the run."""
    glu_rows: GluRows | None = None
    """For a run with --moe-mlp-glu-interleave-size: halves or interleaved, as its rows were saved. It is asked for only
    where the checkpoint does not tell."""
    megatron_flags: Texts = ()
    """Megatron's model flags as one text, to be checked like saved args. A command line can give them directly."""

    @classmethod
    def from_other_flags(cls, words: list[str]) -> dict[str, object]:
        return {"megatron_flags": shlex.join(words)}

    @model_validator(mode="after")
    def _has_no_misspelt_flag(self) -> Self:
        flags.parse(self.megatron_flags, self.spellings().keys() - _LIKE_MEGATRONS)
        return self

    def published(self) -> dict[str, Any]:
        """The flags that we ignore may hold secrets, as --wandb-key does."""
        return self.recorded() | {"megatron_flags": flags.only_checked(self.megatron_flags)}


class MegatronDegrees(WithFamily):
    target_tp: PositiveInt | None = None
    """Megatron's tensor-parallel degree. The default is the source's, or else 1."""
    target_pp: PositiveInt | None = None
    """The number of pipeline stages. The default is the source's, or else 1."""
    target_ep: PositiveInt | None = None
    """The expert-parallel degree. The default is the source's, or else 1."""


class ToMegatron(MegatronDegrees):
    transformer_impl: Literal["transformer_engine", "local"] | None = None
    """Whose layers will load a legacy checkpoint: transformer_engine or local. The default is the source's, or else
    transformer_engine. Either kind loads torch_dist."""


class PrintingFlags(JobOptions):
    allow_incomplete_flags: bool = False
    """Go on although Megatron's flags alone do not build this model. The receipt lists what they lack."""


class ToAnyTarget(FromDeepSpeed, FromMegatron, FromStateDict, ToMegatron, PrintingFlags, Exporting):
    format: Format | None = None
    """torch_dist, which Megatron loads at any degrees, or legacy, which it calls torch. The default is torch_dist,
    unless the source is legacy."""
    target_prefix: str = ""
    """What to put before each name of a DCP output: `model.` for `dcp.load({"model": state_dict}, ...)`."""


class WithOptimizer(JobOptions):
    consumed_samples: NonNegativeInt | None = None
    """How many samples the run has trained on, for Megatron's schedule and data loader. The default is the source's
    count, which FSDP does not save."""
    allow_hyperparameter_changes: bool = False
    """Go on although the target cannot hold a rate, a decay or what is frozen. The receipt lists the changes."""


class Averaging(JobOptions):
    weights: Annotated[str, BeforeValidator(_joined)] | None = None
    """A weight for each input, such as 3,-1,5. Or minus-sqrt, or ema:DECAY, for inputs from the oldest to the newest.
    The default is equal weights."""


class Conversion(ToAnyTarget, WithOptimizer, Averaging):
    """What the pipeline is asked to do. An option that the job does not have keeps its default."""

    input_dir: Folder
    output_dir: Folder
    origin_hf_dir: ModelName | None = None
    optimizer: bool = False
    check_same: bool = False

    @classmethod
    def of_job(cls, options: JobOptions, **others: Any) -> Self:
        return cls.model_construct(**dict(options) | others)

    def for_averaging(self) -> Self:
        """How each input of a mean is read: unquantised, with float32 for whatever is computed."""
        return self.model_copy(update={"dtype": "float32", "quantize": None, "quantize_like_origin": False})

    def fill_patterns(self) -> Patterns:
        return Patterns(self.fill_from_origin)

    def selection(self, is_served: bool) -> Selection:
        """Quantised weights stay so only where the target `is_served`. This reads the family's file."""
        is_cast = self.dtype not in (None, "origin") and self.scheme != LIKE_ORIGIN
        is_quantized_anew = self.scheme not in (None, LIKE_ORIGIN) or bool(self.keep_precision)
        return Selection(
            prefix=self.prefix,
            drop=Patterns(self.drop),
            megatron_flags=flags.parse(self.megatron_flags, ()),
            dequantize=is_cast or is_quantized_anew or not is_served,
            dtype=self.dtype,
            family=self.own_family(),
            glu_rows=self.glu_rows,
            model_type=None if self.model_type == "GPT" else self.model_type,  # as Megatron's own converter is told
            tokenizer=self.tokenizer,
            optimizer=self.optimizer,
            ema=self.ema,
        )

    def refuse_any_of(self, names: Iterable[str], why: str, fix: str) -> None:
        for name in self.given(names):
            if name == "megatron_flags":
                flags.require_checked(self.megatron_flags, ToAnyTarget.spellings())
            spelt = self.megatron_flags[0].split()[0] if name == "megatron_flags" else flag(name)
            raise Refusal(spelt, f"this option does not apply here, as {why}", fix)
