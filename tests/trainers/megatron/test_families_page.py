from pathlib import Path

from ckptjobs.models.families import model_types
from docs import families

MOST_USED = {"deepseek_v2", "deepseek_v4", "gemma3_text", "gemma3", "gemma4_text", "gemma4", "nemotron_h"}
MOST_USED |= {"qwen2_5_vl", "qwen3_vl_moe"}


def test_the_page_is_what_the_tables_say():
    assert Path(families.__file__).with_suffix(".md").read_text() == families.page()


def test_every_family_has_a_proof_and_the_most_used_are_there():
    proved = {kind for kind in model_types() if families.proofs(kind)}
    assert proved == set(model_types())
    assert proved >= MOST_USED
    assert len(proved) >= 55
