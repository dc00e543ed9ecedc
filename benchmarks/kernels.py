"""What each computing path does with one CPU second, from memory to memory: `python -m benchmarks.kernels`.

The figure is the larger of the bytes taken and the bytes made. The matrix is far larger than the processor's cache.
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from ckptjobs.models import lora
from ckptjobs.models.quantization import glm
from ckptjobs.models.quantization.decoder import decoded
from ckptjobs.models.quantization.encoder import encoders
from ckptjobs.models.quantization.registry import SCHEMES
from ckptjobs.tensors import fused
from ckptjobs.tensors.boxes import regions
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckptjobs.tensors.lazy import Held
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.values import cast

SHAPE, RANK = (8192, 4096), 16


def noise(dtype, shape=SHAPE):
    return Held(np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype.numeric), dtype)


def paths():
    """Each one's name, its source, and what it makes."""
    wide, narrow, half = map(noise, (FLOAT32, BFLOAT16, FLOAT16))
    yield "a copy", narrow, [narrow]
    yield "float32 to bfloat16", wide, [cast(wide, BFLOAT16, "")]
    yield "bfloat16 to float16", narrow, [cast(narrow, FLOAT16, "")]
    for name, scheme in SCHEMES.items():
        tensors = encoders({"weight": narrow}, scheme)["weight"].tensors
        yield f"to {name}", narrow, tensors.values()
        with Reader() as reader:
            stored = {key: Held(tensor.read(reader), tensor.dtype) for key, tensor in tensors.items()}
        yield f"from {name}", stored[next(iter(stored))], [decoded("weight", scheme, stored, BFLOAT16)]
    factors = lora.Factors(noise(FLOAT32, (RANK, SHAPE[1])), noise(FLOAT32, (SHAPE[0], RANK)), embedding=False)
    yield "LoRA merge", narrow, [lora.merged(narrow, factors, 2.0, False, BFLOAT16, "")]
    experts = noise(BFLOAT16, (2880, 5760))
    yield "a transpose", experts, [experts.permute(1, 0)]
    for bits in (8, 4):
        yield f"SAT int{bits}", half, glm.quantized(half, bits, "")


def cpu_seconds(tensors):
    block = np.empty(BLOCK, np.uint8)
    began = time.process_time()
    with Reader() as reader, threadpool_limits(1, "blas"):
        for tensor in tensors:
            for start, shape in regions(tensor.shape, BLOCK // tensor.dtype.size):
                tensor.fill(start, np.ndarray(shape, tensor.dtype.raw, block), reader)
    return time.process_time() - began


if __name__ == "__main__":
    np.empty(2 * BLOCK, np.uint8)  # as the engine does, so that malloc reuses pages
    ways = {"compiled": True, "numpy": False} if fused.compiled else {"numpy": False}
    print(f"{'GB for each CPU second':24}", *(f"{way:>8}" for way in ways))
    for name, source, made in paths():
        size, speeds = max(source.nbytes, sum(tensor.nbytes for tensor in made)), []
        for is_compiled in ways.values():
            fused.compiled = is_compiled
            speeds.append(size / min(cpu_seconds(made) for _ in range(9)) / 1e9)
        print(f"{name:24}", *(f"{speed:8.1f}" for speed in speeds))
