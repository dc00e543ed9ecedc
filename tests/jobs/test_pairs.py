"""A dense and a MoE model, from every source to every target. Each target's own loader is the judge."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import assert_same_tensors, ok, on_ranks, randomized, tiny_model
from tests.trainers.fsdp import trainers as fsdp
from tests.trainers.megatron import trainer as megatron
from tests.trainers.megatron.models import TOKENS

MODELS = {
    "dense": ("qwen2", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}),
}
DEGREES = {"dense": {"target_tp": 2}, "moe": {"target_ep": 2}}
SOURCES = ["trained", "bin", "state.pt", "dcp", "verl", "saved/torch_dist", "saved/legacy"]


@dataclass
class Scene:
    root: Path
    model: object
    logits: torch.Tensor

    def convert(self, source, target, **flags):
        output = self.root / "to" / target / source
        return output, ok("convert", self.root / source, output, origin_hf_dir=self.root / "origin", to=target, **flags)

    def megatron_task(self, source, **flags):
        _, result = self.convert(source, "megatron", transformer_impl="local", **flags)
        return megatron.Task(megatron.printed_flags(result.out), TOKENS)


def _save_sources(roots, tasks):
    for root in roots:
        fsdp.save_every_way(root / "trained", root, (2,))
    return megatron.work(tasks)


def _load_targets(folders, tasks):
    return {key: fsdp.load_into(origin, folder, "") for key, (origin, folder) in folders.items()}, megatron.work(tasks)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """FSDP2 and Megatron save the sources. Megatron's logits show that it held the model when it did."""
    found, tasks = {}, {}
    for name, (kind, sizes) in MODELS.items():
        root = tmp_path_factory.mktemp(name)
        model = tiny_model(kind, seed=1, dtype=torch.float32, head_dim=16, **sizes)
        model.save_pretrained(root / "origin")
        randomized(model, 2).save_pretrained(root / "trained")
        model.config.save_pretrained(root / "bin")
        torch.save(model.state_dict(), root / "bin" / "pytorch_model.bin")
        torch.save({"net": model.state_dict(), "epoch": 3}, root / "state.pt")
        with torch.no_grad():
            found[name] = Scene(root, model, model(TOKENS).logits)
        tasks[name] = found[name].megatron_task("trained", format="legacy", **DEGREES[name])
        tasks[name].save_to = root / "saved"
    logits = on_ranks(2, _save_sources, [scene.root for scene in found.values()], tasks)[-1]
    for name, scene in found.items():
        torch.testing.assert_close(logits[name][..., :101], scene.logits, atol=1e-4, rtol=0)
    return found


@pytest.fixture(scope="module")
def loaded(scenes):
    """What FSDP2 holds, and what Megatron computes at PP 2, after loading each output."""
    folders, tasks = {}, {}
    for name, scene in scenes.items():
        for source in SOURCES:
            folders[name, source] = scene.root / "origin", scene.convert(source, "dcp")[0]
            tasks[name, source] = scene.megatron_task(source, target_pp=2, force=True)
    return on_ranks(2, _load_targets, folders, tasks)[-1]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", MODELS)
class TestEverySource:
    def test_transformers_loads_it(self, scenes, name, source):
        output, _ = scenes[name].convert(source, "hf")
        model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
        assert_same_tensors(model.state_dict(), scenes[name].model.state_dict())

    def test_fsdp2_loads_it(self, scenes, loaded, name, source):
        assert_same_tensors(loaded[0][name, source], scenes[name].model.state_dict())

    def test_megatron_loads_it(self, scenes, loaded, name, source):
        torch.testing.assert_close(loaded[1][name, source][..., :101], scenes[name].logits, atol=1e-4, rtol=0)
