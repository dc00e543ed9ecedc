"""A Megatron run with flat buckets, laid out by plain torch in one process. Its state is AdamW's on the same model."""

import copy

import torch

from tests.targets.migrate import adam
from tests.trainers.megatron.writer import save_megatron

_IN_A_LAYER = (
    "linear_proj",
    "linear_qkv.layer_norm",
    "linear_qkv",
    "linear_fc1.layer_norm",
    "linear_fc1",
    "linear_fc2",
)


def trained(model, steps=3):
    """The model in float32, and its optimizer after some steps."""
    optimizer = adam.adamw(model.float())
    for _ in range(steps):
        adam.step_towards_zero(optimizer)
    return model, optimizer


def slot_as_model(model, optimizer, slot):
    """A copy of the model that holds one slot in place of its weights."""
    holder, tensors = copy.deepcopy(model), adam.tensors_of(model, optimizer)
    for name, param in holder.named_parameters():
        param.data = tensors[f"{name}:{slot}"].clone()
    return holder


def groups_of(optimizer):
    step = int(next(iter(optimizer.state.values()))["step"])
    marks = {"lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False, "step": step}
    return [
        settings | marks | {"wd_mult": wd} for settings, wd in zip(adam.settings_of(optimizer), (1.0, 0.0), strict=True)
    ]


def _in_module_order(tensors):
    def place(name):
        if not name.startswith("decoder.layers."):
            return (-1 if name.startswith("embedding") else 1000, 0)
        return int(name.split(".")[2]), next(place for place, part in enumerate(_IN_A_LAYER) if part in name)

    return {name: tensors[name] for name in sorted(tensors, key=place) if tensors[name] is not None}


def save_legacy_run(model, optimizer, run, tp=2, spoil=lambda buffer: None):
    """Of a Llama. `spoil` may change a rank's flat tensors before they are saved."""
    groups, flat = groups_of(optimizer), {}
    for slot, kind in {"master": "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}.items():

        def flatten(state, rank, kind=kind):
            buffer = torch.empty(0)
            for tensor in reversed(_in_module_order(state["model"]).values()):
                buffer = torch.cat([buffer, torch.full([-len(buffer) % 64], torch.nan), tensor.flatten()])
            flat.setdefault(rank, {})[kind] = buffer

        save_megatron(
            slot_as_model(model, optimizer, slot), run, groups[0]["step"], format="legacy", tp=tp, edit=flatten
        )

    def with_optimizer(state, _):
        state.update(model=_in_module_order(state["model"]), optimizer={"optimizer": {"param_groups": groups}})

    save_megatron(copy.deepcopy(model).bfloat16(), run, groups[0]["step"], format="legacy", tp=tp, edit=with_optimizer)
    for rank, buffer in flat.items():
        spoil(buffer)
        saved = {"buckets_coalesced": True, 0: {(torch.bfloat16, torch.float32): buffer}}
        torch.save(saved, next(run.glob("iter_*")) / rank / "distrib_optim.pt")
    return run
