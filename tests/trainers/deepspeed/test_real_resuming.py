"""A DeepSpeed run on two ranks goes on alone, by the lines that `migrate --to deepspeed` prints."""

import textwrap

import torch

from tests.helpers import assert_same_tensors, ok, on_ranks, randomized
from tests.trainers.deepspeed.training import _config, _engine, _held, _step, build

_KIND = {"tied": True, "frozen": True, "buffers": True}


def _train(run):
    engine = _engine(build(**_KIND), _config({"stage": 2}))
    _step(engine)
    engine.save_checkpoint(str(run), client_state={"epoch": 7})
    return _held(engine, {})


def _printed(advice, start):
    return textwrap.dedent("\n".join(line for line in advice.splitlines() if line.startswith(start)))


def _resume(advice):
    found = {}
    for stage in (1, 3):
        model = randomized(build(**_KIND), seed=9).train()
        exec(_printed(advice, "  model."), {"model": model, "torch": torch})
        frozen = {name: p.detach().bfloat16() for name, p in model.named_parameters() if not p.requires_grad}
        engine = _engine(model, _config({"stage": stage}, {"checkpoint": {"load_universal": True}}))
        exec(_printed(advice, ("  engine.", "  for ", "      ")), {"engine": engine})
        held = _held(engine, {})
        _step(engine)
        inner = engine.optimizer.optimizer
        steps = {int(state["step"]) for state in inner.state.values()}
        found[stage] = held, frozen, steps, [(group["lr"], group["weight_decay"]) for group in inner.param_groups]
        engine.destroy()
    return found


def test_the_run_goes_on_at_another_size_and_stage(tmp_path):
    trained, _ = on_ranks(2, _train, tmp_path / "run")

    advice = ok("migrate", tmp_path / "run", tmp_path / "out", to="deepspeed").out

    [resumed] = on_ranks(1, _resume, advice)
    start = {name: p.detach().bfloat16() for name, p in build(**_KIND).named_parameters() if not p.requires_grad}
    for held, frozen, steps, settings in resumed.values():
        for slot, tensors in trained.items():
            assert_same_tensors(held[slot], tensors)
        assert_same_tensors(frozen, start)
        assert (steps, settings) == ({2}, [(0.01, 0.1), (0.02, 0.0)])
    assert torch.load(tmp_path / "out" / "global_step1" / "mp_rank_00_model_states.pt")["epoch"] == 7
