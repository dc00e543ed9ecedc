"""Making an unquantised model and a quantised one comparable, tensor by tensor."""

from ckptjobs.core.errors import Corrupt
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization.quantizing import encoded, with_experts_as_in
from ckptjobs.hf.weights.precision import is_plain_float, plain_dtype
from ckptjobs.models.quantization import decoder
from ckptjobs.models.quantization.scheme import Contents
from ckptjobs.models.training.state import Tensors
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast, gap, same_bits


def dequantized_like(plain: Tensors, origin: Origin) -> Tensors:
    """The origin's tensors. Each quantised weight is rounded to the dtype that it has among `plain`."""
    stored, values = origin.model.tensors, origin.values(FLOAT32)
    decoded = [name for name in values.keys() & plain.keys() if values[name] is not stored.get(name)]
    decoded = [name for name in decoded if is_plain_float(plain[name])]
    return {**values, **{name: cast(values[name], plain[name].dtype, name, check=False) for name in decoded}}


def _is_copy(plain: Lazy, decoded: Lazy) -> bool:
    """Most weights that are no copy show it in their first row."""
    start, row = (0,) * plain.ndim, (*[1] * (plain.ndim - 1), plain.shape[-1])
    try:
        with Reader(finishing=False) as reader:
            if gap(plain.crop(start, row), decoded.crop(start, row), reader).count:
                return False
        return same_bits(plain, decoded)
    except Corrupt:  # the comparison itself reports that
        return False


def aligned(plain: Tensors, quantized: Tensors, contents: Contents, casts: bool) -> tuple[Tensors, Tensors]:
    """Both under the same names. `contents` are the quantised one's.

    A weight of `plain` is quantised as the other is, after a cast to the other's dtype if `casts` is set. But where it
    is exactly the other's dequantisation, the other is dequantised.
    """
    ours = dict(with_experts_as_in(plain, contents))
    theirs = dict(quantized)
    dtype = plain_dtype(quantized, None)
    copies, schemes = {}, {}
    for name, stored in contents.weights.items():
        weight = ours.get(name)
        if weight is not None and is_plain_float(weight) and weight.shape == stored.shape:
            decoded = cast(decoder.decoded(name, stored.scheme, quantized, FLOAT32), weight.dtype, name, check=False)
            if _is_copy(weight, decoded):
                copies[name] = decoded
            schemes[name] = stored.scheme
    sources = {name: cast(ours[name], dtype, name, check=False) if casts else ours[name] for name in schemes}
    _, encoders = encoded(sources, schemes, refuses_non_finite=False)
    for name, encoder in encoders.items():
        if name in copies:
            for part in encoder.tensors:
                del theirs[part]
            theirs[name] = copies[name]
        else:
            del ours[name]
            ours |= encoder.tensors
    return ours, theirs
