import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # trainers and broadcast-load would want a GPU for each rank
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ["CUDA_VISIBLE_DEVICES"]:
        pytest.skip("on a machine with a GPU, run CUDA_VISIBLE_DEVICES=0 pytest -m gpu")
