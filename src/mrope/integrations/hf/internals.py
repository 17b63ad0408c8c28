"""The private attributes of transformers, accelerate and kernels that the patch reads."""

from typing import Any


def attention_name(module: Any) -> Any:
    return module.config._attn_implementation


def accelerate_hook(module: Any) -> Any:
    return module.__dict__.get("_hf_hook")


def is_device_hook(hook: Any) -> bool:
    """accelerate's `device_map` gives every module such a hook."""
    return type(hook).__name__ == "AlignDevicesHook"


def method_slot(module: Any, name: str) -> str:
    """accelerate wraps `forward` on the instance, and keeps the method that it found under another name."""
    return "_old_forward" if name == "forward" and "_old_forward" in module.__dict__ else name


def is_kernelized(module: Any) -> bool:
    """Whether `kernelize` has replaced a function that the module calls."""
    return any("forward" in each.__dict__ for each in module.__dict__.get("_kernel_funcs", {}).values())
