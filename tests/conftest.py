import os

import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. Without a GPU, its kernels run on CPU tensors under the interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
