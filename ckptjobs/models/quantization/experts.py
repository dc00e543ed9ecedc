"""Some models save a layer's experts in two stacks. compressed-tensors has only matrices, so there they are apart."""

from collections.abc import Collection, Mapping

from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy, join, stack

GATE_UP, DOWN = ".gate_up_proj", ".down_proj"
_APART = ("gate_proj", "up_proj", "down_proj")


def _is_transposed(gate_up: Shape, down: Shape) -> bool | None:
    """Whether the inputs come before the outputs. None if these are not the two stacks of a gated MLP."""
    if len(down) != 3:
        return None
    count, rows, columns = down
    if gate_up == (count, 2 * columns, rows):
        return False
    return True if gate_up == (count, columns, 2 * rows) else None


def stacks(shapes: Mapping[str, Shape]) -> dict[str, bool]:
    """Each module whose experts can be taken apart -> whether it is transposed. GPT-OSS's, with biases, cannot."""
    found = {}
    for module in (name.removesuffix(GATE_UP) for name in shapes if name.endswith(GATE_UP)):
        is_transposed = _is_transposed(shapes[module + GATE_UP], shapes.get(module + DOWN, ()))
        if is_transposed is not None and f"{module}{GATE_UP}_bias" not in shapes:
            found[module] = is_transposed
    return found


def names_apart(module: str, count: int) -> list[str]:
    return [f"{module}.{expert}.{leaf}.weight" for expert in range(count) for leaf in _APART]


def split(tensors: Mapping[str, Lazy], modules: Collection[str]) -> dict[str, Lazy]:
    """The stacks of these modules become a gate, an up and a down projection for each expert."""
    result = dict(tensors)
    for module, is_transposed in stacks({name: tensor.shape for name, tensor in tensors.items()}).items():
        if module in modules:
            gate_up, down = result.pop(module + GATE_UP), result.pop(module + DOWN)
            if is_transposed:
                gate_up, down = gate_up.permute(0, 2, 1), down.permute(0, 2, 1)
            pairs = zip(gate_up.unstack(), down.unstack(), strict=True)
            matrices = [matrix for both, last in pairs for matrix in (*both.chunk(2), last)]
            result.update(zip(names_apart(module, down.shape[0]), matrices, strict=True))
    return result


def stacked(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> dict[str, Lazy]:
    """The reverse of `split`, wherever a model of these shapes has stacks."""
    result = dict(tensors)
    for module, is_transposed in stacks(shapes).items():
        names = names_apart(module, shapes[module + DOWN][0])
        kinds = {(index % 3 == 2, tensors[n].dtype, tensors[n].shape) for index, n in enumerate(names) if n in tensors}
        if len(kinds) == 2 and all(name in tensors for name in names):
            gates, ups, downs = (stack([result.pop(name) for name in names[first::3]]) for first in range(3))
            for suffix, whole in ((GATE_UP, join([gates, ups], 1)), (DOWN, downs)):
                result[module + suffix] = whole.permute(0, 2, 1) if is_transposed else whole
    return result
