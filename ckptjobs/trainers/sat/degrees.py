"""Which tensor-parallel degrees a SwissArmyTransformer model allows."""

from math import gcd, isqrt

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.trainers.sat.layout import Layout


def head_count(layout: Layout, stated: int | None, stated_by: str, where: Location) -> int | None:
    """The stated count if it fits the shapes. Else what `inv_freq` suggests, which is a multiple of the truth."""
    width = layout.attention * layout.tp

    def fits(heads: int) -> bool:
        return not (width % heads or heads % layout.tp or layout.keys % (width // heads))

    if stated is not None:
        if not fits(stated):
            cause = (
                f"{stated_by} gives {stated} heads, which do not fit {layout.tp} ranks of {layout.attention} query rows"
            )
            raise Refusal(where, cause, "Pass the model's true head count with --num-heads.")
        return stated
    size = next((2 * tensor.shape[0] for name, tensor in layout.ranks[0].items() if name.endswith("inv_freq")), 0)
    return width // size if size and not width % size and fits(width // size) else None


def _counts(layout: Layout, heads: int | None, bits: int | None) -> dict[str, int]:
    """What a degree must divide."""
    width, inner = layout.attention * layout.tp, layout.inner * layout.tp
    counts = {"the attention width of {}": width} if heads is None else {"the {} heads": heads}
    if layout.keys != layout.attention:
        head = width // heads if heads else 1
        counts["the {} multi-query heads" if heads else "the {} key rows"] = layout.keys * layout.tp // head
    counts["the inner size of {}"] = inner
    if "vocabulary" in layout.blocks:
        counts["the vocabulary of {}"] = layout.blocks["vocabulary"][0] * layout.tp
    if bits == 4:
        counts["the {} pairs of attention columns that int4 packs"] = width // 2
        counts["the {} pairs of inner columns that int4 packs"] = inner // 2
    return counts


def require_degree(layout: Layout, tp: int, heads: int | None, bits: int | None, where: Location) -> None:
    """`bits` is the width of the weights to be written, if they are quantised."""
    sizes = layout.hidden, layout.attention * layout.tp, layout.inner * layout.tp
    if bits == 4 and (odd := [size for size in sizes if size % 2]):
        cause = f"int4 packs two columns to a byte, but a weight has {odd[0]}, where an even number is needed"
        raise Refusal(where, cause, "Quantise to 8 bits.")
    counts = _counts(layout, heads, bits)
    most = gcd(*counts.values(), 0 if heads else layout.tp)
    small = [degree for degree in range(1, isqrt(most) + 1) if not most % degree]
    fitting = f"The degrees that fit are {some(sorted({*small, *(most // degree for degree in small)}), 30)}"
    fitting += "." if heads else "; others may, once --num-heads gives the head count."
    if failed := [what.format(count) for what, count in counts.items() if count % tp]:
        raise Refusal(where, f"--target-tp {tp} does not divide {' or '.join(failed)}", fitting)
    if heads is None and layout.tp % tp:
        cause = f"going from {layout.tp} ranks to {tp} cuts through ranks, and nothing here says where a head ends"
        raise Refusal(where, cause, f"Pass --num-heads. {fitting}")
