"""Rewrite a SwissArmyTransformer checkpoint at another tensor-parallel degree, and quantise it if asked."""

from typing import Annotated

from pydantic import AfterValidator, Field

from ckptjobs.core import limits
from ckptjobs.core.options import Flags, Folder
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline.options import Everyday, WithoutOrigin
from ckptjobs.trainers import runs
from ckptjobs.trainers.sat import reshard
from ckptjobs.trainers.sat.trainer import SAT


def _bit_width(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError("the width is 4 or 8")
    return bits


class Options(WithoutOrigin, Everyday):
    example = "--input-dir glm-130b --output-dir glm-130b-tp4 --target-tp 4"

    input_dir: Annotated[Folder, Flags(("--input-folder",))]
    """The checkpoint: the folder that holds `latest`, or one iteration's folder."""
    output_dir: Annotated[Folder, Flags(("--output-folder",))]
    """Where the new checkpoint goes."""
    target_tp: Annotated[int, Field(ge=1, le=limits.RANKS)] = 4
    """How many tensor-parallel ranks to write."""
    num_heads: Annotated[int, Field(ge=1)] | None = None
    """The model's attention heads. Needed only to cut ranks where neither a config nor `inv_freq` gives the count."""
    quantization_bit_width: Annotated[int, AfterValidator(_bit_width)] | None = None
    """Quantise each layer's four linear weights from fp16 to 8 or 4 bits, as GLM-130B's kernels read them."""
    allow_rank_drift: bool = False
    """Go on although ranks' copies of a replicated tensor differ. The receipt lists those tensors."""


def plan(options: Options) -> Plan:
    options.mention_unused_origin()
    checkpoint = SAT.read(runs.choose_for(SAT, options.input_dir, options.iteration))
    bits = options.quantization_bit_width
    return reshard.plan(checkpoint, options.target_tp, bits, options.num_heads, options.allow_rank_drift)
