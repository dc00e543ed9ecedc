"""A pretrained model learns new tokens, a chat template and a stop token under the Trainer, and is converted."""

import peft
import pytest
import torch
import transformers

from tests.helpers import ok

BASE = "distilbert/distilgpt2"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHAT = [{"role": "user", "content": "What moves?"}, {"role": "assistant", "content": "Bytes, exactly."}]


def answer(model, tokenizer):
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        ids = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("lora", [None, "merge"])
def test_the_output_says_what_the_trained_model_says_and_stops_where_it_does(tmp_path, lora):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<user>", "<assistant>"]})
    tokenizer.chat_template = TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if lora:
        new_tokens = list(range(len(tokenizer) - 3, len(tokenizer)))
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            lora_alpha=32,
            target_modules=["c_attn", "c_fc"],
            fan_in_fan_out=True,
            trainable_token_indices={"wte": new_tokens},
        )
        model = peft.get_peft_model(model, config)
    ids = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    steps, rate = (30, 2e-3) if lora else (16, 1e-3)
    settings = {"max_steps": steps, "save_steps": steps, "learning_rate": rate, "save_only_model": True}
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], **settings)
    data = [{"input_ids": ids, "labels": ids}]
    collate = transformers.default_data_collator
    transformers.Trainer(model, arguments, collate, train_dataset=data, processing_class=tokenizer).train()
    assert answer(model, tokenizer) == "Bytes, exactly.<end>"

    ok("convert", tmp_path / "run", tmp_path / "out", lora=lora, origin_hf_dir=None if lora else BASE)

    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert answer(served, transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == "Bytes, exactly.<end>"
