import sys

import pytest
import torch

PLACING = {"compute_3d_position_ids", "get_vision_position_ids", "get_llm_pos_ids_for_vision"}


@pytest.fixture(autouse=True)
def _full_precision_convolutions():
    """cuDNN's TF32 would make the tower's output depend on what else is in the batch."""
    with pytest.MonkeyPatch.context() as own:  # A test may undo the shared one.
        own.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield


@pytest.fixture(autouse=True)
def _deduplicate_small_batches(monkeypatch):
    """On a GPU, batches as small as ours would not be worth it."""
    monkeypatch.setattr("mrope.integrations.hf.deduplication.GPU_TOKENS_PER_SEGMENT", 0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def forbid_stock_rotation(monkeypatch):
    """Call it with a model to make all stock code for positions, tables and rotation raise."""

    def ran(*args, **kwargs):
        raise AssertionError("stock code ran")

    def forbid(model):
        # Some families borrow their decoder and tower from another.
        for module in {type(module).__module__ for module in model.modules()}:
            if module.startswith("transformers.models."):
                forbid_in(sys.modules[module])

    def forbid_in(modeling):
        for name, value in list(vars(modeling).items()):
            # Every stock rotation calls this. A function in place of the rotation itself would be obeyed.
            # Qwen4 keeps its own attention, and only takes our angles.
            if name.startswith("rotate_half") and "qwen4" not in modeling.__name__:
                monkeypatch.setattr(modeling, name, ran)
            elif name.endswith("RotaryEmbedding"):
                monkeypatch.setattr(value, "forward", ran)
            elif isinstance(value, type):
                for method in vars(value).keys() & PLACING:
                    monkeypatch.setattr(value, method, ran)

    return forbid
