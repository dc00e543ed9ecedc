"""With `moe_mlp_glu_interleave_size`, each rank holds an expert's gate and up rows in turn, in blocks of that size.

Megatron-LM saves them so up to 0.20. From 0.21 on it puts the gate rows first as it saves, and so does Megatron-Bridge.
Both 0.20 and 0.21 write checkpoint_version 3.1, so there only the user can say.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy
from ckptjobs.trainers.megatron import run_config
from ckptjobs.trainers.megatron.arguments import INTERLEAVE_SIZES
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, count_in
from ckptjobs.trainers.megatron.cuts import Cut, row_axis

GluRows = Literal["halves", "interleaved"]

_ROUTED, _SHARED = INTERLEAVE_SIZES


def in_halves(
    tensors: Mapping[str, Lazy], files: MegatronFiles, flags: Mapping[str, Any], stated: GluRows | None
) -> dict[str, Lazy]:
    """With all gate rows before all up rows. `stated` is what the user says of the saved order."""
    args = {**files.args, **flags}
    sizes = {".mlp.experts.linear_fc1.": args.get(_ROUTED) and count_in(args, _ROUTED, files.folder)}
    if args.get("use_grouped_gemm_for_shared_expert") and args.get(_SHARED):
        sizes[".mlp.shared_experts.linear_fc1."] = count_in(args, _SHARED, files.folder)
    if not any(sizes.values()) and stated == "interleaved":
        raise Refusal("--glu-rows", "nothing gives the size of the blocks", "Add --moe-mlp-glu-interleave-size N.")
    result = dict(tensors)
    if not any(sizes.values()) or (stated or _saved_order(files)) == "halves":
        return result
    if files.degrees is None:
        cause = "its rows are interleaved on each rank, and no args say how many ranks there were"
        raise Refusal(files.folder, cause, "Load it in a Megatron that undoes that, and save it again.")
    for name, tensor in tensors.items():
        for module, size in sizes.items():
            if size and module in name:
                result[name] = _undone(name, tensor, size, files.degrees.of(name), files)
    return result


def _saved_order(files: MegatronFiles) -> GluRows:
    if run_config.BUILT_BY in files.args:
        return "halves"
    is_saved = any(files.args.get(name) for name in INTERLEAVE_SIZES)
    if is_saved and files.common.get("checkpoint_version") == 3.0 and files.args.get("moe_grouped_gemm"):
        return "interleaved"
    cause = "its args or the command line say that gate and up rows were interleaved, but not how they were saved"
    fix = "Pass --glu-rows interleaved for Megatron-LM up to 0.20, or --glu-rows halves for 0.21 and Megatron-Bridge."
    raise Refusal(files.folder, cause, fix)


def _undone(name: str, tensor: Lazy, size: int, ranks: int, files: MegatronFiles) -> Lazy:
    """The reader took each rank's first half for gate rows, so cut the tensor into the ranks' shares again."""
    axis = row_axis(name)
    if tensor.ndim <= axis or not tensor.nbytes or tensor.shape[axis] % (2 * size * ranks):
        cause = f"{name} is {tensor}, which {ranks} ranks cannot hold in blocks of {size} gate and {size} up rows"
        raise Refusal(files.folder, cause, "Pass --glu-rows halves if its rows are not interleaved.")
    cut = Cut(axis, halves=2)
    rows = np.arange(tensor.shape[axis] // ranks).reshape(-1, 2, size).swapaxes(0, 1).ravel()
    return cut.join([share.take(rows, axis) for share in cut.split(tensor, ranks)])
