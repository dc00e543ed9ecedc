"""One function for each parser that we wrote. Each takes any bytes, and must return or raise `Refusal`.

Nothing here imports torch: `seeds.py` writes the folders that these work in.
"""

import zipfile
from contextlib import suppress

import ckptjobs
from ckptjobs.batch.manifest import parse as parse_manifest
from ckptjobs.formats import dcp_safetensors, safetensors_file, torch_file
from ckptjobs.storage.sources import Record, SourceFile
from ckptjobs.tensors.boxes import regions
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.trainers.fsdp import rank_files as verl


def _read_some(tensors):
    with Reader() as reader:
        for tensor in tensors:
            tensor.crop(*next(regions(tensor.shape, 1 << 16))).read(reader)


def _read_and_lay_out(path):
    found = torch_file.read(path)
    _read_some(leaf for _, leaf in torch_file.leaves(found.tree, path) if isinstance(leaf, Lazy))
    torch_file.parts(found.tree, protocol=found.protocol)


def zip_records(home, data):
    """A whole `torch.save` file, zipped or not."""
    (home / "file.pt").write_bytes(data)
    with suppress(ckptjobs.Refusal), Reader() as reader:  # as a DCP chunk, whose second reading goes by the first
        chunk = Record(SourceFile(home / "file.pt"), 0, len(data))
        _read_some([torch_file.read_tensor(chunk, reader.bytes_at, reader.notes) for _ in range(2)])
    _read_and_lay_out(home / "file.pt")


def pickles(home, data):
    """The pickle alone, in a sound archive, so that no CRC shields it. verl's reader looks deepest into one."""
    path = home / "model_world_size_1_rank_0.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", data)
        for key in range(6):
            archive.writestr(f"a/data/{key}", bytes(256))
    with suppress(ckptjobs.Refusal):
        _read_some(verl.read(home, [path.name])[0].weights.values())
    _read_and_lay_out(path)


def dcp_metadata(home, data):
    (home / "dcp" / ".metadata").write_bytes(data)
    ckptjobs.convert(
        "fsdp-to-hf",
        input_dir=home / "dcp",
        origin_hf_dir=home / "origin",
        output_dir=home / "out",
        force=True,
        workers=1,
    )


def safetensors_headers(home, data):
    path = home / "shard-00001-model-00001-of-00001.safetensors"
    path.write_bytes(len(data).to_bytes(8, "little") + data + bytes(40))
    tensors = safetensors_file.read(path).tensors
    _read_some(tensors.values())
    safetensors_file.file("out", tensors)
    _read_some(dcp_safetensors.read(home, [path.name])[0].values())


def manifest(home, data):
    parse_manifest(data, home / "manifest.yaml")


TARGETS = {target.__name__: target for target in (zip_records, pickles, dcp_metadata, safetensors_headers, manifest)}


def attempt(name, home, data):
    """Whether the input was accepted."""
    try:
        TARGETS[name](home, data)
    except ckptjobs.Refusal:
        return False
    return True
