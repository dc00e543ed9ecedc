"""With `moe_mlp_glu_interleave_size`, each rank holds an expert's gate and up rows in turn, in blocks of that size.

Megatron-LM saves them so up to 0.20. From 0.21 on it puts the gate rows first as it saves, and so does Megatron-Bridge.
Both 0.20 and 0.21 write checkpoint_version 3.1, so there only the user can say.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.megatron import run_config
from ckptjobs.trainers.megatron.arguments import INTERLEAVE_SIZES
from ckptjobs.trainers.megatron.checkpoint import Degrees, MegatronFiles, count_in
from ckptjobs.trainers.megatron.cuts import row_axis
from ckptjobs.trainers.tensor_parallel import HALVES, Cut

GluRows = Literal["halves", "interleaved"]

_ROUTED, _SHARED = INTERLEAVE_SIZES


def is_in_args(files: MegatronFiles) -> bool:
    return any(files.args.get(name) for name in INTERLEAVE_SIZES)


def _block_sizes(
    tensors: Mapping[str, Lazy], files: MegatronFiles, flags: Mapping[str, Any], stated: GluRows | None
) -> dict[str, int]:
    """Of the tensors that were saved interleaved. `stated` is what the user says of the saved order."""
    args = {**files.args, **flags}
    sizes = {".mlp.experts.linear_fc1.": args.get(_ROUTED) and count_in(args, _ROUTED, files.folder)}
    if args.get("use_grouped_gemm_for_shared_expert") and args.get(_SHARED):
        sizes[".mlp.shared_experts.linear_fc1."] = count_in(args, _SHARED, files.folder)
    if not any(sizes.values()) and stated == "interleaved":
        raise Refusal("--glu-rows", "nothing gives the size of the blocks", "Add --moe-mlp-glu-interleave-size N.")
    if not any(sizes.values()) or (stated or _saved_order(files)) == "halves":
        return {}
    return {name: size for name in tensors for module, size in sizes.items() if size and module in name}


def in_halves(
    tensors: Mapping[str, Lazy], files: MegatronFiles, flags: Mapping[str, Any], stated: GluRows | None
) -> dict[str, Lazy]:
    """With all gate rows before all up rows."""
    sizes = _block_sizes(tensors, files, flags, stated)
    if not sizes:
        return dict(tensors)
    if files.degrees is None:
        cause = "its rows are interleaved on each rank, and no args say how many ranks there were"
        raise Refusal(files.folder, cause, "Load it in a Megatron that undoes that, and save it again.")
    result = dict(tensors)
    for name, size in sizes.items():
        ranks, fix = files.degrees.of(name), "Pass --glu-rows halves if its rows are not interleaved."
        _require_blocks(name, tensors[name], size, ranks, files, fix)
        result[name] = _reordered(name, tensors[name], ranks, (-1, 2, size))
    return result


def for_degrees(
    tensors: Mapping[str, Lazy], files: MegatronFiles, stated: GluRows | None, degrees: Degrees
) -> dict[str, Lazy]:
    """In the order in which the same Megatron, with the same flags, would have saved them at these degrees."""
    result = in_halves(tensors, files, {}, stated)
    for name, size in _block_sizes(tensors, files, {}, stated).items():
        _require_blocks(name, result[name], size, degrees.of(name), files, "Choose another --target-tp.")
        result[name] = _reordered(name, result[name], degrees.of(name), (2, -1, size))
    return result


def _saved_order(files: MegatronFiles) -> GluRows:
    if run_config.BUILT_BY in files.args:
        return "halves"
    if is_in_args(files) and files.common.get("checkpoint_version") == 3.0 and files.args.get("moe_grouped_gemm"):
        return "interleaved"
    cause = "its args or the command line say that gate and up rows were interleaved, but not how they were saved"
    fix = "Pass --glu-rows interleaved for Megatron-LM up to 0.20, or --glu-rows halves for 0.21 and Megatron-Bridge."
    raise Refusal(files.folder, cause, fix)


def _require_blocks(name: str, tensor: Lazy, size: int, ranks: int, files: MegatronFiles, fix: str) -> None:
    axis = row_axis(name)
    if tensor.ndim <= axis or not tensor.nbytes or tensor.shape[axis] % (2 * size * ranks):
        cause = f"{name} is {tensor}, which {ranks} ranks cannot hold in blocks of {size} gate and {size} up rows"
        raise Refusal(files.folder, cause, fix)


def _reordered(name: str, tensor: Lazy, ranks: int, blocks: tuple[int, int, int]) -> Lazy:
    """Each rank's rows, seen in the shape `blocks`, with the first two axes swapped.

    Readers and writers take each rank's first half for gate rows, so the tensor is cut into the ranks' shares again.
    """
    axis = row_axis(name)
    cut = Cut(axis, HALVES)
    rows = np.arange(tensor.shape[axis] // ranks).reshape(blocks).swapaxes(0, 1).ravel()
    return cut.join([share.take(rows, axis) for share in cut.split(tensor, ranks)])
