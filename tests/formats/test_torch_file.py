"""Our reader against `torch.save`, and our writers against `torch.load`, `dcp.load` and the safetensors library."""

import argparse
import collections
import dataclasses
import enum
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from safetensors.torch import load_file, save_file

from ckptjobs import Refusal
from ckptjobs.engine import copier
from ckptjobs.engine.plan import alone
from ckptjobs.formats import dcp, dcp_writer, safetensors_file, torch_file
from ckptjobs.tensors.reader import Reader
from tests.helpers import assert_same_bits, assert_same_tensors, bits, save_dcp


class Colour(enum.Enum):
    RED = 3


class Outer:
    @dataclasses.dataclass
    class Inner:
        size: int


class Folder:
    def __init__(self, path):
        self.path = path

    def partial(self, file):
        return self.path / file.name

    def finish(self, unit, checksums):
        pass


def write(files, folder):
    folder.mkdir(exist_ok=True)
    copier.write(alone(files), Folder(folder), 3, lambda count: None)


def tensors():
    torch.manual_seed(0)
    flat = torch.randn(1000)
    return {
        "view": flat[7:42].view(5, 7),
        "columns": flat.view(20, 50)[:, 3:9],
        "transposed": torch.randn(130, 70).bfloat16().t(),
        "several blocks": torch.randn(1500, 1001),
        "scalar": torch.tensor(2**60 + 1),
        "empty": torch.empty(0, 3),
        "mask": torch.rand(3, 5) > 0.5,
        "odd": torch.tensor([-0.0, torch.nan, torch.inf]).half(),
        "float8": torch.randn(6).to(torch.float8_e4m3fn),
        "complex": torch.randn(4, dtype=torch.complex64),
    }


def assert_reads_as(found, want):
    with Reader() as reader:
        for name, tensor in want.items():
            assert (f"torch.{found[name].dtype}", found[name].shape) == (str(tensor.dtype), tensor.shape)
            assert found[name].read(reader).tobytes() == bits(tensor).numpy().tobytes(), name


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 4), (False, 2)])
def test_a_tree_comes_back_with_every_object_as_it_was(tmp_path, zipped, protocol):
    weights = collections.OrderedDict(tensors())
    weights._metadata = {"": {"version": 1}}
    weights["tied"] = weights["view"]
    weights["parameter"] = torch.nn.Parameter(torch.randn(3))
    args = argparse.Namespace(
        dtype=torch.bfloat16, colour=Colour.RED, shape=torch.Size([2, 3]), tags={"a"}, raw=b"\xff"
    )
    others = {"args": args, "counts": collections.defaultdict(list, a=[1]), "queue": collections.deque([1, 2])}
    others["nested"] = Outer.Inner(4)
    tree = {"model": weights, "rng": np.arange(5, dtype=np.uint32), **others}
    torch.save(tree, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)

    found = torch_file.read(tmp_path / "in.pt")
    assert_reads_as(found.tree["model"], weights)
    write([torch_file.file("out.pt", found.tree, protocol=found.protocol)], tmp_path)

    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    back = torch.load(tmp_path / "out.pt", weights_only=False, mmap=True)
    assert_same_tensors(back["model"], weights)
    assert {key: back[key] for key in others} == others
    assert back["rng"].tolist() == [0, 1, 2, 3, 4]
    assert back["model"]._metadata == weights._metadata
    assert back["model"]["tied"].data_ptr() == back["model"]["view"].data_ptr()
    assert isinstance(back["model"]["parameter"], torch.nn.Parameter)
    assert back["model"]["parameter"].requires_grad


def test_a_file_that_was_zipped_again_is_read_where_its_records_now_lie(tmp_path):
    torch.save(tensors(), tmp_path / "in.pt")
    for name, method in [("stored.pt", zipfile.ZIP_STORED), ("deflated.pt", zipfile.ZIP_DEFLATED)]:
        with zipfile.ZipFile(tmp_path / "in.pt") as old, zipfile.ZipFile(tmp_path / name, "w", method) as new:
            new.comment = b"x" * 3000
            for record in reversed(old.namelist()):
                new.writestr(record, old.read(record))

    assert_reads_as(torch_file.read(tmp_path / "stored.pt").tree, tensors())
    with pytest.raises(Refusal, match="compressed"):
        torch_file.read(tmp_path / "deflated.pt")


def test_a_pickle_that_calls_os_system_runs_nothing(tmp_path):
    class Call:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    torch.save({"w": torch.ones(2), "call": Call()}, tmp_path / "in.pt")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Call()))

    assert torch_file.read(tmp_path / "in.pt").tree["w"].shape == (2,)
    with pytest.raises(Refusal, match="not the index"):
        dcp.Contents(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data", [b"\x80\x02Nr\xff\xff\xff\x7f.", b"\x80\x04\x8e" + bytes([0, 0, 0, 0, 9, 0, 0, 0]) + b"."]
)
def test_a_tiny_pickle_cannot_ask_for_gigabytes(tmp_path, data):
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(Refusal, match=r"memo index|ends too soon"):
        dcp.Contents(tmp_path)


def test_dcp_is_read_as_torch_wrote_it_and_written_as_torch_reads_it(tmp_path):
    found = dcp.Contents(save_dcp({"model": tensors(), "step": 7}, tmp_path / "in", thread_count=2))
    assert_reads_as(found, {f"model.{name}": tensor for name, tensor in tensors().items()})
    assert ([*found.objects], found.load("step"), found.paths["model.view"]) == (["step"], 7, ("model", "view"))

    write(dcp_writer.files(found, {"step": 8}, paths=found.paths), tmp_path / "out")

    state = {"model": {name: torch.zeros_like(tensor) for name, tensor in tensors().items()}, "step": 0}
    torch_dcp.load(state, checkpoint_id=tmp_path / "out", no_dist=True)
    assert_same_tensors(state["model"], tensors())
    assert state["step"] == 8


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname"])
def test_a_name_in_the_index_cannot_lead_outside_the_checkpoint(tmp_path, name):
    folder = save_dcp({"w": torch.ones(3)}, tmp_path / "in")
    (folder / "__0_0.distcp").rename(tmp_path / "secret")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = name
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(Refusal, match="outside the checkpoint"):
        dcp.Contents(folder)


def test_safetensors_agree_with_the_library_both_ways(tmp_path):
    want = {name: tensor.contiguous().clone() for name, tensor in tensors().items()}
    save_file(want, tmp_path / "in.safetensors")

    found = safetensors_file.read(tmp_path / "in.safetensors").tensors
    assert_reads_as(found, want)
    write([safetensors_file.file("out.safetensors", found)], tmp_path)

    for name, tensor in load_file(tmp_path / "out.safetensors").items():
        assert_same_bits(tensor, want.pop(name))
    assert not want


def test_chunks_of_one_size_keep_their_own_strides_and_crcs(tmp_path):
    want = {f"w{n}": torch.randn(6, 6).t() if n % 3 == 2 else torch.randn(6, 6) for n in range(8)}
    folder = save_dcp(want, tmp_path / "in")
    assert_reads_as(dcp.Contents(folder), want)

    data, raw = (folder / "__0_0.distcp").read_bytes(), want["w7"].numpy().tobytes()
    (folder / "__0_0.distcp").write_bytes(data.replace(raw, raw[::-1]))
    with pytest.raises(Refusal, match="w7 is corrupt"):
        assert_reads_as(dcp.Contents(folder), want)
