import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.helpers import assert_same_tensors, cli, hf_weights, tiny_model
from tests.trainers.megatron.writer import on_disk

_MOE = {"num_experts": 12, "moe_intermediate_size": 14, "num_experts_per_tok": 2}
_MODELS = {
    "llama": ("llama", {}),
    "deep": ("qwen3", {"num_hidden_layers": 12}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {**_MOE, "num_hidden_layers": 2}),
    "square_moe": ("qwen3_moe", {**_MOE, "moe_intermediate_size": 24, "num_hidden_layers": 2}),
}


@dataclass
class Trained:
    """A model, and an origin that has its config and other weights."""

    model: object
    origin: Path

    def convert(self, run, *words, **flags):
        flags = {"hf_checkpoint": self.origin, "output_dir": Path(run).parent / "out", **flags}
        return cli("megatron-to-hf", *words, load=run, **flags)

    def assert_converts(self, run, *words, **flags):
        result = self.convert(run, *words, force=True, **flags)
        assert result.status == 0, result.err
        assert_same_tensors(hf_weights(Path(run).parent / "out"), on_disk(self.model))
        return result


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    @functools.cache
    def make(name="llama"):
        kind, sizes = _MODELS[name]
        origin = tmp_path_factory.mktemp("origin")
        tiny_model(kind, seed=1, **sizes).save_pretrained(origin)
        return Trained(tiny_model(kind, **sizes), origin)

    return make


@pytest.fixture
def run(tmp_path):
    return tmp_path / "a run's checkpoints"
