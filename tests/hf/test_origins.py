"""Origins that leave something open: a bare config, or a model that transformers cannot build."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, randomized
from tests.pipeline.test_match_origin import config_of, convert, converted


def test_without_weights_to_follow_stacked_experts_lie_as_they_are_published(tmp_path):
    text = {"hidden_size": 24, "moe_intermediate_size": 10, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12, "num_experts": 5, "vocab_size": 50}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 10, "num_heads": 2, "out_hidden_size": 24}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]})
    model = randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    config.architectures = [type(model).__name__]
    config.save_pretrained(tmp_path / "origin")

    got = converted(tmp_path, model.state_dict())

    for part in ("gate_up_proj", "down_proj"):
        name = f"model.language_model.layers.0.mlp.experts.{part}"
        assert_same_bits(got[name], model.state_dict()[name].mT)
    assert_same_tensors(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def unknown_origin(folder, is_tied, dtype=torch.bfloat16):
    """Gives a trained model whose two tables differ."""
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "of_next_year", "vocab_size": 11, "dtype": "float32"}')
    tables = torch.arange(4 * 11 * 3).reshape(4, 11, 3).to(dtype)
    head = tables[0 if is_tied else 1]
    save_file({"embedding.weight": tables[0].clone(), "output.weight": head.clone()}, folder / "model.safetensors")
    return {"embedding.weight": tables[2], "output.weight": tables[3]}


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_origins_values_show_a_tie_that_transformers_cannot(tmp_path, is_tied):
    state = unknown_origin(tmp_path / "origin", is_tied)
    if is_tied:
        assert_refused(convert(tmp_path, state), "ties output.weight to embedding.weight")
        state["output.weight"] = state["embedding.weight"].clone()
    assert_same_tensors(converted(tmp_path, state), state)


def test_a_cast_is_refused_where_nothing_shows_what_must_stay_float32(tmp_path):
    state = unknown_origin(tmp_path / "origin", False, torch.float32)
    assert_refused(convert(tmp_path, state, dtype="bfloat16"), "float32", "--allow-unchecked")

    got = converted(tmp_path, dtype="bfloat16", allow_unchecked=True)

    assert_same_tensors(got, {name: tensor.bfloat16() for name, tensor in state.items()})
    assert config_of(tmp_path / "out")["dtype"] == "bfloat16"
