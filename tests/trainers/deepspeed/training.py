"""Real DeepSpeed on CPU ranks. What it saves is held against what its engine says that it holds."""

import copy
import os
import time
from argparse import Namespace

import torch
import torch.distributed as dist

from tests.helpers import randomized, tiny_model

FROZEN = "model.layers.1."
MOMENTS = ("exp_avg", "exp_avg_sq")
# name -> (its `zero_optimization`, further config, how the model differs)
SETUPS = {
    "stage 0": ({"stage": 0}, {"bf16": {"enabled": False}}, {}),
    "stage 1": ({"stage": 1}, {}, {"tied": True, "frozen": True}),
    "BF16_Optimizer": ({"stage": 1}, {"data_types": {"grad_accum_dtype": "fp32"}}, {}),
    "stage 2": ({"stage": 2}, {}, {"buffers": True}),
    "stage 2, reordered": ({"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}, {}, {}),
    "stage 2, offloaded": ({"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}, {}, {}),
    "stage 3": ({"stage": 3}, {}, {"buffers": True}),
    "stage 3, sub-groups": ({"stage": 3, "sub_group_size": 500}, {}, {"tied": True, "frozen": True}),
}
WRAPPED = ("stage 1", "stage 2", "stage 3")
"""These are also trained with a value head."""


def build(tied=False, frozen=False, buffers=False):
    """Sizes are odd, so that two ranks need padding. A DeepSeek router has a buffer that is saved."""
    sizes = {"hidden_size": 21, "intermediate_size": 35, "num_hidden_layers": 2, "tie_word_embeddings": tied}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1}
    if buffers:
        sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
        sizes |= {"moe_intermediate_size": 7, "first_k_dense_replace": 1, "partial_rotary_factor": 1.0}
        sizes |= {"experts_implementation": "eager"}
    model = tiny_model("glm4_moe" if buffers else "llama", dtype=torch.float32, **sizes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not (frozen and name.startswith(FROZEN))
    return model.train()


class WithValueHead(torch.nn.Module):
    """As in trl, its state dict leaves out the prefix that the language model's parameters have."""

    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, torch.nn.Linear(model.config.hidden_size, 1)

    def forward(self, **inputs):
        output = self.pretrained_model(**inputs, output_hidden_states=True)
        return Namespace(loss=output.loss + self.v_head(output.hidden_states[-1]).mean())

    def state_dict(self, *args, **keywords):
        return self.pretrained_model.state_dict() | self.v_head.state_dict(prefix="v_head.")


def _deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    return deepspeed


def _config(zero, more=None):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if zero["stage"] == 3:
        buckets |= {"stage3_prefetch_bucket_size": 1000, "stage3_param_persistence_threshold": 30}
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_optimization": buckets | zero}
    return config | {"zero_force_ds_cpu_optimizer": False} | (more or {})


def _engine(model, config):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    return _deepspeed().initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)[0]


def _step(engine):
    generator = torch.Generator().manual_seed(10 * engine.global_steps + dist.get_rank())
    tokens = torch.randint(3, 101, (2, 8), generator=generator)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def _held(engine, before):
    """The masters and moments by name. `before` has what is not trained."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if not engine.zero_optimization():
        return {"master": copy.deepcopy(engine.module.state_dict())}
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # it links all groups when only the first has state
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    named = engine.module.named_parameters(remove_duplicate=False)
    trained = {name: parameter for name, parameter in named if parameter.requires_grad}
    held = {"master": before | {name: safe_get_full_fp32_param(p).clone() for name, p in trained.items()}}
    for moment in MOMENTS:
        held[moment] = {name: safe_get_full_optimizer_state(p, moment).clone() for name, p in trained.items()}
    return held


def _to_universal(tag):
    from deepspeed.checkpoint import ds_to_universal

    folders = {"input_folder": str(tag), "output_folder": f"{tag}_universal"}
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    ds_to_universal.main(
        Namespace(**folders, **workers, keep_temp_folder=False, strict=True, inject_missing_state=True)
    )


def train_every_way(root):
    """Each setup's run has `global_step1`, which `latest` names, and a later tag `best`. Gives what each held."""
    held = {}
    for setup, (zero, more, kind) in SETUPS.items():
        model = build(**kind)
        engine = _engine(model, _config(zero, more))
        untouched = {name: tensor.bfloat16() for name, tensor in build(**kind).state_dict().items()}
        untouched |= {name: buffer.clone() for name, buffer in model.named_buffers() if name in untouched}
        for step, tag in {1: None, 2: "best"}.items():
            _step(engine)
            engine.save_checkpoint(str(root / setup), tag, save_latest=tag is None)
            held[setup, step] = _held(engine, untouched)
        engine.destroy()
    for setup in WRAPPED:
        zero, _, kind = SETUPS[setup]
        model = WithValueHead(build(**kind))
        engine = _engine(model, _config(zero))
        _step(engine)
        engine.save_checkpoint(str(root / f"{setup}, wrapped"))
        masters = {name.removeprefix("pretrained_model."): t for name, t in _held(engine, {})["master"].items()}
        held[setup, "wrapped"] = {"master": held[setup, 1]["master"] | masters}
        engine.destroy()
    if dist.get_rank() == 0:
        for setup in ("stage 2", "stage 3, sub-groups"):
            _to_universal(root / setup / "global_step1")
    return held


def _pause_before_each_file(engine, gate):
    """Rank 0 waits until the test has looked at the run, and has removed `gate`."""
    save = engine.checkpoint_engine.save

    def paused(*args, **keywords):
        if dist.get_rank() == 0:
            gate.touch()
            while gate.exists():
                time.sleep(0.05)
        return save(*args, **keywords)

    engine.checkpoint_engine.save = paused


def _train_alone(run, stage, gate):
    engine, held = _engine(randomized(build(), stage).train(), _config({"stage": stage})), {}
    _pause_before_each_file(engine, gate)
    for step in (1, 2):
        _step(engine)
        held[step] = _held(engine, {})["master"]
        engine.save_checkpoint(str(run))
    engine.destroy()
    return held


def _train_under_the_trainer(run, gate):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    os.environ |= {"LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"], "OMP_NUM_THREADS": "1"}  # as torchrun sets them
    held = {}

    class Watcher(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            _pause_before_each_file(trainer.deepspeed, gate)

        def on_save(self, args, state, control, **_):
            held[state.global_step] = _held(trainer.deepspeed, {})["master"]

    config = _config({"stage": 3, "stage3_gather_16bit_weights_on_model_save": True})
    settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    settings |= {"bf16": True, "use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    model = randomized(build(), 7)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(3, 99).reshape(12, 8)]
    arguments = TrainingArguments(str(run), deepspeed=config, **settings)
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Watcher()])
    trainer.train()
    return held


def train_slowly(runs, gate):
    """Three runs of two saves, one after the other. Gives the masters of each save."""
    held = {f"stage{stage}": _train_alone(runs / f"stage{stage}", stage, gate) for stage in (2, 3)}
    return held | {"trainer": _train_under_the_trainer(runs / "trainer", gate)}
