"""torch's and Numba's private names: what they tell, and that the package does without each."""

import pytest
import torch
from torch import nn

from mrope.rotary import internals


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_each_kind_of_hook_is_seen(register, compiled):
    def seen():
        def ask(x):
            return x + internals.has_hooks(module)

        torch.compiler.reset()
        return (torch.compile(ask, backend="eager", fullgraph=True) if compiled else ask)(torch.zeros(()))

    module = nn.Identity()
    assert not seen()
    with register(module, lambda *arguments: None):
        assert seen()
    assert not seen()
