import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision_convolutions(monkeypatch):
    """cuDNN's TF32 would make the tower's output depend on what else is in the batch."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def forbid_stock_rotation(monkeypatch):
    """Call it with a model to make all stock code for positions, tables and rotation raise."""

    def ran(*args, **kwargs):
        raise AssertionError("stock code ran")

    def forbid(model):
        family = model.config.model_type
        modeling = sys.modules[f"transformers.models.{family}.modeling_{family}"]
        for name, value in list(vars(modeling).items()):
            if name.startswith("apply_") or name == "rotate_half":
                monkeypatch.setattr(modeling, name, ran)
            elif name.endswith("RotaryEmbedding"):
                monkeypatch.setattr(value, "forward", ran)
            elif isinstance(value, type) and hasattr(value, "compute_3d_position_ids"):
                monkeypatch.setattr(value, "compute_3d_position_ids", ran)
                monkeypatch.setattr(value, "get_vision_position_ids", ran)

    return forbid
