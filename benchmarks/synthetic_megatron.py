"""Large torch_dist checkpoints for timing, laid out by our own writer. The tests, not these, prove the layouts."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

from ckptjobs.engine.plan import File, Trailer, json_file
from ckptjobs.formats import dcp
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.models.families import family_of
from ckptjobs.models.model import Model
from ckptjobs.targets.megatron import writer
from ckptjobs.tensors.dtypes import BFLOAT16
from ckptjobs.tensors.lazy import Lazy, zeros
from ckptjobs.trainers.megatron import arguments
from ckptjobs.trainers.megatron.checkpoint import Degrees, Target
from ckptjobs.trainers.megatron.names import Spelling


@cache  # copies of one tensor must agree
def _noise(size: int) -> bytes:
    """Finite in any dtype."""
    return os.urandom(size).translate(bytes(range(64)) * 4)


def _save(files: Iterable[File], folder: Path, sparse: bool) -> None:
    """Tensors become random bytes with true checksums, or else holes with none."""
    for file in files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / file.name, "wb") as out:
            sums = []
            for part in file.parts:
                if not isinstance(part, Lazy):
                    out.write(part.render(sums) if isinstance(part, Trailer) else part)
                elif sparse:
                    out.seek(part.nbytes, os.SEEK_CUR)
                    sums.append(0)
                else:
                    out.write(data := _noise(part.nbytes))
                    sums.append(crc32(data))
            out.truncate()


def write(hf_config: Mapping[str, Any], root: Path, *, sparse: bool, tp: int = 1) -> int:
    """Make the checkpoint `root/in` and its origin `root/origin`, and give the number of chunks."""
    model = Model(*family_of(hf_config, "the benchmark"), mtp_layers=hf_config.get("num_nextn_predict_layers", 0))
    tensors = {name: zeros(BFLOAT16, shape) for name, shape in model.megatron_shapes.items()}
    target = Target("torch_dist", Degrees(tp=tp, etp=tp), Spelling(), family=model.family)
    written = writer.write(tensors, arguments.as_megatron_takes(model.args), target, root)
    _save((file for unit in written.units for file in unit), root / "in", sparse)
    origin = hf.weight_shards(model.to_hf(tensors, "the benchmark")[0], 5 * 10**9)
    _save([*origin, json_file(file_names.CONFIG, hf_config)], root / "origin", sparse=True)
    stored = dcp.Contents(root / "in" / "release")
    return sum(len(stored.chunks(name)) for name in stored)
