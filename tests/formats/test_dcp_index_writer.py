"""Python's own unpickler, with torch's classes, is the judge of the opcodes."""

import pickle

import torch
from torch.distributed.checkpoint import metadata

from ckptjobs.formats.dcp_index_writer import IndexWriter
from ckptjobs.tensors import dtypes


def test_any_name_shape_and_place_reach_torch_as_they_were_given():
    shapes = {"100%b": (), "é" * 200: (1 << 33,), **{f"n.{n}": (2,) * (n % 7) for n in range(300)}}
    index = IndexWriter()
    for number, (name, shape) in enumerate(shapes.items()):
        index.add_tensor(name, dtypes.BFLOAT16, shape, [(shape, shape, (f"file {number}", number << 30, number))])
    index.add_object("step", ("last", 0, 5))

    read = pickle.loads(index.pickled({"step": ("state", 3, "step")}))

    assert list(read.state_dict_metadata) == [*shapes, "step"]
    for number, (name, shape) in enumerate(shapes.items()):
        size, properties = torch.Size(shape), metadata.TensorProperties(torch.bfloat16)
        chunk = metadata.ChunkStorageMetadata(size, size)
        assert read.state_dict_metadata[name] == metadata.TensorStorageMetadata(properties, size, [chunk])
        place = read.storage_data[metadata.MetadataIndex(name, size)]
        assert (place.relative_path, place.offset, place.length) == (f"file {number}", number << 30, number)
    assert read.state_dict_metadata["step"] == metadata.BytesStorageMetadata()
    assert read.storage_data[metadata.MetadataIndex("step")].length == 5
    assert read.planner_data == {"step": ("state", 3, "step")}
