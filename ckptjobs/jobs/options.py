"""The options that several jobs share, and the plain values that they stand for."""

import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.options import Folder, Force, IterationOption, JobOptions, ModelName, Size, Texts
from ckptjobs.core.patterns import Patterns
from ckptjobs.models import families
from ckptjobs.models.family import Family
from ckptjobs.trainers.deepspeed import tags
from ckptjobs.trainers.huggingface.adapter_config import LoraChoice
from ckptjobs.trainers.huggingface.export import Changes
from ckptjobs.trainers.huggingface.extra_weights import Choice
from ckptjobs.trainers.megatron import flags
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.megatron.interleaving import GluRows
from ckptjobs.trainers.megatron.output import Layers, Layout
from ckptjobs.trainers.trainer import Selection

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _dtype_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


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


class Fitting(Everyday):
    """Of a job that reads a model under Hugging Face's names."""

    leave_behind: Texts = ()
    """Ignore the weight files beside the model that match this shell pattern, such as a value head. Repeatable."""

    def beside(self) -> Choice:
        return Choice(Patterns(self.leave_behind))


class FromHuggingFace(Fitting):
    reads_a_model = True

    input_dir: Folder
    """The Hugging Face folder."""
    origin_hf_dir: ModelName | None = None
    """The model whose config describes the input. The default is the input's own."""
    allow_origin_mismatch: bool = False
    """Go on with the origin's config, although the input's says otherwise."""


class Exporting(Fitting):
    """Of a job that fits a model to an origin."""

    dtype: DTypeName | None = None
    """Cast to bfloat16, float16 or float32, or with `origin` to each tensor's dtype there. By default, no cast."""
    fill_from_origin: Texts = ()
    """Take from the origin the tensors that the checkpoint lacks and that match this shell pattern. Repeatable."""
    drop: Texts = ()
    """Leave out the tensors, of the checkpoint or the origin, that match this shell pattern. Repeatable."""
    allow_origin_mismatch: bool = False
    """Go on with the origin's config, although the run was trained with another. The receipt lists the differences."""
    allow_missing_weights: bool = False
    """Let --drop leave out weights that the config calls for. transformers then initialises them at random."""
    allow_unchecked: bool = False
    """Go on where transformers cannot build the model, and so cannot make a check that the job needs."""
    tokenizer: Folder | None = None
    """The folder of the tokenizer to write. The default is the one that the run saved, or else the origin's."""
    vocab_size: PositiveInt | None = None
    """Keep this many rows of the vocabulary, and say so in the config. The default is what the run's config, tokenizer
    or Megatron args account for, or else the origin's."""
    carry: Texts = ()
    """Copy the weight files beside the model that match this shell pattern. Repeatable."""
    max_shard_size: Size = 5_000_000_000
    """The most bytes of tensors in one safetensors file, such as 2GB or 500MiB."""
    quantize_like_origin: bool = False
    """Write block FP8 with its scales wherever the origin has it."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""

    def changes(self, lora: LoraChoice | None = None) -> Changes:
        return Changes(
            lora=lora or LoraChoice(),
            fill=Patterns(self.fill_from_origin),
            dtype=self.dtype,
            quantize=self.quantize_like_origin,
            allow_mismatch=self.allow_origin_mismatch,
            allow_unchecked=self.allow_unchecked,
            beside=self.beside(),
        )

    def beside(self) -> Choice:
        return Choice(Patterns(self.leave_behind), Patterns(self.carry))


class FromStateDict(JobOptions):
    """Of a job whose input has transformers' own names."""

    prefix: str | None = None
    """What the model's names begin with in the checkpoint. The default is the prefix that matches the origin."""
    lora: Literal["adapter", "merge"] | None = None
    """Write LoRA weights as an `adapter` that peft loads, or `merge` them. The default refuses them."""
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """LoRA's alpha, for a scale of alpha / rank, where no adapter_config.json lies beside the checkpoint."""
    lora_config: Folder | None = None
    """The trainer's adapter_config.json. Needed for rsLoRA and for alphas that differ by module."""

    def lora_choice(self) -> LoraChoice:
        return LoraChoice(self.lora, self.lora_alpha, self.lora_config)


class FromDeepSpeed(Everyday):
    tag: Annotated[str, Field(min_length=1)] | None = None
    """Which of DeepSpeed's tags to take, by its name. The default is the one that `latest` names."""

    def tagged(self, folder: Path) -> Path:
        """The tag's folder, if a tag is asked for."""
        if self.tag is not None and self.iteration is not None:
            raise Refusal("--tag", "--iteration chooses a save too", "Give one of them.")
        return folder if self.tag is None else tags.named(folder, self.tag)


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

    def parsed_megatron_flags(self, ours: Collection[str]) -> dict[str, Any]:
        """A flag that is nearly one of `ours` is refused as a misspelling."""
        return flags.parse(self.megatron_flags, set(ours) - {"tokenizer", "model_type"})  # Megatron has many like these

    def with_megatron_choices(self, selection: Selection) -> Selection:
        """This reads the family's file."""
        family = self.own_family()
        model_type = None if self.model_type == "GPT" else self.model_type  # as Megatron's own converter is told
        return replace(selection, family=family, glu_rows=self.glu_rows, model_type=model_type)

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
    transformer_impl: Layers | None = None
    """Whose layers will load a legacy checkpoint: transformer_engine or local. The default is the source's, or else
    transformer_engine. Either kind loads torch_dist."""

    def megatron_layout(self, folder: Path, format: Format | None) -> Layout:
        return Layout(
            folder, format, self.target_tp, self.target_pp, self.target_ep, self.transformer_impl, self.own_family()
        )
