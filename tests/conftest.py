import os
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. Without a GPU, its kernels run on CPU tensors under the interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Call it with a family for the folder of a small random checkpoint. Leave the folder as it is."""
    from tests.experiments.checkpoints import save_checkpoint

    return cache(lambda family, seed=0: save_checkpoint(family, tmp_path_factory.mktemp(family), seed))
