"""Lazy tensors against numpy, on random trees, chunkings and regions."""

import zlib
from itertools import product
from math import prod

import numpy as np
import pytest

from ckptjobs import Refusal
from ckptjobs.core.errors import Corrupt
from ckptjobs.storage.sources import Record, SourceFile
from ckptjobs.tensors import dtypes, fused, lazy, stored
from ckptjobs.tensors.boxes import regions, replaced, window
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.tiles import assemble


class Maker:
    """Builds a lazy tensor and, by numpy alone, the array that it must equal."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.files = folder, np.random.default_rng(seed), 0
        self.dtype = dtypes.BY_NAME[self.rng.choice(["uint8", "bfloat16", "float32", "int64"])]

    def below(self, stop):
        return int(self.rng.integers(stop))

    def array(self, shape):
        return self.rng.integers(0, 256, prod(shape) * self.dtype.size, np.uint8).view(self.dtype.raw).reshape(shape)

    def stored(self, want):
        """In a file, as a view of a larger storage whose axes are in any order."""
        order, steps = self.rng.permutation(want.ndim), [1 + (self.below(4) == 0) for _ in want.shape]
        before = [self.below(3) * self.below(2) for _ in want.shape]
        whole = [a + n * step + self.below(2) for a, n, step in zip(before, want.shape, steps, strict=True)]
        storage = self.array(tuple(whole[axis] for axis in order))
        box = (slice(a, a + n * step, step) for a, n, step in zip(before, want.shape, steps, strict=True))
        view = storage.transpose(np.argsort(order))[(*box, ...)]
        view[...] = want
        self.files += 1
        path, lead = self.folder / str(self.files), self.below(9)
        path.write_bytes(bytes(lead) + storage.tobytes())
        record = Record(SourceFile(path), lead, storage.nbytes, zlib.crc32(storage.tobytes()))
        strides = tuple(stride // want.itemsize for stride in view.strides)
        offset = (view.ctypes.data - storage.ctypes.data) // want.itemsize
        return stored.Stored(record, self.dtype, want.shape, strides, offset)

    def tiles(self, want, corner, depth):
        if depth == 0 or not want.ndim or not want.size:
            return [(corner, self.stored(want))]
        axis = self.below(want.ndim)
        cut = self.below(want.shape[axis] + 1)
        first, second = np.split(want, [cut], axis)
        beyond = replaced(corner, axis, corner[axis] + cut)
        return self.tiles(first, corner, depth - 1) + self.tiles(second, beyond, depth - 1)

    def chunked(self, want):
        tiles = self.tiles(want, (0,) * want.ndim, self.below(4))
        self.rng.shuffle(tiles)
        return assemble(self.dtype, want.shape, tiles, self.folder, "t")

    def box(self, shape):
        start = tuple(self.below(size) * self.below(2) for size in shape)
        return start, tuple(
            max(1, (n - a) - self.below(n - a) * self.below(2)) for a, n in zip(start, shape, strict=True)
        )

    def tree(self, depth):
        if depth == 0:
            want = self.array(tuple(1 + self.below(9) for _ in range(self.below(4))))
            return self.chunked(want), want
        tensor, want = self.tree(depth - 1)
        axis = self.below(max(want.ndim, 1))
        match self.below(8) if want.ndim else 0:
            case 0:
                return tensor.unsqueeze(axis), np.expand_dims(want, axis)
            case 1:
                start, shape = self.box(want.shape)
                return tensor.crop(start, shape), want[tuple(map(slice, start, np.add(start, shape)))]
            case 2:
                order = self.rng.permutation(want.ndim).tolist()
                return tensor.permute(*order), want.transpose(order)
            case 3:
                indices = self.rng.integers(0, want.shape[axis], 1 + self.below(20))
                return tensor.take(indices, axis), want.take(indices, axis)
            case 4:
                other = self.array(replaced(want.shape, axis, 1 + self.below(30)))
                return lazy.join([self.chunked(other), tensor], axis), np.concatenate([other, want], axis)
            case 5:
                padding = lazy.zeros(self.dtype, want.shape)
                return lazy.stack([tensor, padding], axis), np.stack([want, np.zeros_like(want)], axis)
            case 6:
                index = self.below(want.shape[axis])
                chosen = tensor.select(index, axis) if axis or index % 2 else tensor.unstack()[index]
                return chosen, np.asarray(want.take(index, axis))
            case _:
                shape, left = [], want.size
                for _ in range(self.below(4)):
                    shape.append(int(self.rng.choice([n for n in range(1, left + 1) if left % n == 0])))
                    left //= shape[-1]
                return tensor.reshape(*shape, left), want.reshape(*shape, left)


@pytest.mark.parametrize("seed", range(20))
def test_any_region_of_any_tree_equals_numpy(tmp_path, monkeypatch, seed):
    if seed % 2:  # take the paths that large tensors take
        monkeypatch.setattr(stored, "_SPAN", 64)
        monkeypatch.setattr(stored, "_SKIP", 24)
        monkeypatch.setattr(fused, "_STRIP", (2, 3))
        monkeypatch.setattr(lazy, "_SMALL_RUN", 16)
        monkeypatch.setattr(lazy, "_SORTED_AT_ONCE", 32)
    for round_ in range(40):
        (folder := tmp_path / str(round_)).mkdir()
        maker = Maker(folder, [seed, round_])
        tensor, want = maker.tree(maker.below(6))
        with Reader() as reader:
            for _ in range(3):
                start, shape = maker.box(want.shape)
                region = want[(*map(slice, start, np.add(start, shape)), ...)]
                np.testing.assert_array_equal(tensor.crop(start, shape).read(reader), region)
            most = 1 + maker.below(50)
            pieces = [tensor.crop(*box).read(reader).ravel() for box in regions(want.shape, most)]
        assert max(piece.size for piece in pieces) <= most
        np.testing.assert_array_equal(np.concatenate(pieces), want.ravel())


@pytest.mark.parametrize("seed", range(8))
def test_any_region_of_a_run_of_a_flat_buffer_equals_numpy_without_picking(tmp_path, monkeypatch, seed):
    monkeypatch.delattr(lazy._Reshaped, "_pick")
    if seed % 2:
        monkeypatch.setattr(lazy, "BLOCK", 32)
    maker = Maker(tmp_path, seed)
    for _ in range(40):
        shape = tuple(1 + maker.below(7) for _ in range(2 + maker.below(3)))
        lead = maker.below(9)
        want = maker.array((lead + prod(shape) + maker.below(9),))
        parts = np.split(want, np.sort(maker.rng.integers(0, want.size, maker.below(5))))
        flat = lazy.join([maker.stored(p) if p.size and maker.below(5) else lazy.Held(p, maker.dtype) for p in parts])
        tensor = flat.narrow(0, lead, prod(shape)).reshape(*shape)
        want = want[lead : lead + prod(shape)].reshape(shape)
        with Reader() as reader:
            for _ in range(5):
                start, box = maker.box(shape)
                region = want[tuple(map(slice, start, np.add(start, box)))]
                np.testing.assert_array_equal(tensor.crop(start, box).read(reader), region)


@pytest.mark.parametrize("seed", range(20))
def test_each_expert_of_a_layer_of_a_grid_of_chunks_equals_numpy(tmp_path, seed):
    maker = Maker(tmp_path, seed)
    size = (1, 1 + seed % 2, 1 + maker.below(4), 1 + maker.below(4))
    want = maker.array(tuple(length * (1 + maker.below(3)) for length in size))
    corners = list(product(*(range(0, whole, step) for whole, step in zip(want.shape, size, strict=True))))
    maker.rng.shuffle(corners)
    tiles = [(at, maker.stored(window(want, at, size))) for at in corners]
    layer, want = assemble(maker.dtype, want.shape, tiles, tmp_path, "t").select(len(want) - 1), want[-1]
    first = maker.below(want.shape[1])
    rows, want_rows = layer.narrow(1, first, want.shape[1] - first), want[:, first:]
    with Reader() as reader:
        for stack, values in (layer, want), (rows, want_rows), (rows.permute(0, 2, 1), want_rows.transpose(0, 2, 1)):
            np.testing.assert_array_equal([expert.read(reader) for expert in stack.unstack()], values)


def boxes(*corners_and_shapes):
    return [
        (corner, lazy.Held(np.full(shape, n, np.uint8), dtypes.UINT8))
        for n, (corner, shape) in enumerate(corners_and_shapes)
    ]


def test_chunks_need_not_lie_on_a_grid(tmp_path):
    pinwheel = boxes(((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1)), ((1, 1), (1, 1)))
    with Reader() as reader:
        assert assemble(dtypes.UINT8, (3, 3), pinwheel, tmp_path, "t").read(reader).tolist() == [
            [0, 0, 1],
            [3, 4, 1],
            [3, 2, 2],
        ]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (((3, 0), (1, 4)), "gap"),
        (((1, 0), (3, 4)), "overlap"),
        (((2, 1), (2, 4)), "do not fit"),
        (((1, 0), (2, 4)), "overlap"),
        (((0, 0), (2, 4)), "overlap"),
    ],
)
def test_chunks_that_do_not_cover_exactly_once_are_refused(tmp_path, second, cause):
    with pytest.raises(Refusal, match=cause):
        assemble(dtypes.UINT8, (4, 4), boxes(((0, 0), (2, 4)), second), tmp_path, "t")


@pytest.mark.parametrize("seed", range(10))
def test_a_flipped_bit_is_found_however_the_record_is_read(tmp_path, seed):
    rng = np.random.default_rng(seed)
    data = bytearray(rng.bytes(40 * 30))
    crc = zlib.crc32(data)
    data[rng.integers(len(data))] ^= 4
    (tmp_path / "f").write_bytes(data)
    tensor = stored.Stored(Record(SourceFile(tmp_path / "f"), 0, len(data), crc, "w"), dtypes.UINT8, (40, 30))

    with pytest.raises(Corrupt, match="w is corrupt"), Reader() as reader:
        for _ in range(4):
            tensor.narrow(seed % 2, int(rng.integers(20)), 10).read(reader)
