"""Reorder the query and key rows of a Megatron-LLM checkpoint between the two rotary layouts.

Weights, biases, and the optimizer's masters and moments move together. All else comes back unchanged.
"""

from typing import Annotated

from ckptjobs.core.options import Flags, Folder, IterationOption
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline.options import WithoutOrigin
from ckptjobs.trainers import runs
from ckptjobs.trainers.megatron_llm import permute
from ckptjobs.trainers.megatron_llm.trainer import MEGATRON_LLM


class Options(WithoutOrigin):
    example = "--input-dir llama-halves --output-dir llama-pairs"

    input_dir: Folder
    """The checkpoint: the folder that holds `latest_checkpointed_iteration.txt`, or one iteration's folder."""
    output_dir: Folder
    """Where the new checkpoint goes."""
    iteration: IterationOption | None = None
    """Which iteration of a run to take. The default is the one that its tracker names."""
    force: Annotated[bool, Flags(("--overwrite-ok", "-f"))] = False
    """Replace the output, once the new one is whole."""
    revert: bool = False
    """Go from the trainer's order (neighbouring rows rotate together) to Hugging Face's (a head's halves do)."""
    drop_optimizer: bool = False
    """Leave out the optimizer's state. Train on from the result with `--no_load_optim` or `--finetune`."""
    allow_second_permutation: bool = False
    """Go on although a receipt shows that the run began from this job's output in the same direction."""


def plan(options: Options) -> Plan:
    options.mention_unused_origin()
    checkpoint = MEGATRON_LLM.read(runs.choose_for(MEGATRON_LLM, options.input_dir, options.iteration))
    return permute.plan(
        checkpoint,
        options.input_dir,
        revert=options.revert,
        drop_optimizer=options.drop_optimizer,
        allow_second=options.allow_second_permutation,
    )
