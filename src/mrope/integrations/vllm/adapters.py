"""vLLM ignores the scheme in a LoRA adapter's config, and would run the adapter on that of any base."""

import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import wrapt

from mrope.schemes import load
from mrope.schemes.stored import STORED_KEY, read_stored

_loading_manager: ContextVar[Any] = ContextVar("loading_manager", default=None)


def guard_adapters(worker_manager: ModuleType) -> None:
    """One function of vLLM knows the served model, and another that it calls sees the adapter's config."""
    try:
        wrapt.wrap_function_wrapper(worker_manager, "WorkerLoRAManager._load_adapter", _note_manager)
        wrapt.wrap_function_wrapper(worker_manager, "PEFTHelper.from_dict", _read_checked)
    except AttributeError as error:
        warnings.warn(f"mrope cannot check the scheme of adapters in this vLLM ({error})", stacklevel=2)


def check_adapter(adapter: Mapping[str, Any], config: Any) -> None:
    if (scheme := read_stored(adapter)) is None:
        return
    if changes := load(getattr(config, STORED_KEY, None) or config).differences(scheme):
        raise ValueError(
            f"the adapter must be on the scheme of the served model; got another ({'; '.join(changes)}). "
            "Merge it into its base, or serve a base that was saved on its scheme"
        )


def _note_manager(load_adapter: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    token = _loading_manager.set(manager)
    try:
        return load_adapter(*args, **kwargs)
    finally:
        _loading_manager.reset(token)


def _read_checked(from_dict: Any, _: Any, args: Any, kwargs: Any) -> Any:
    adapter = [*args, *kwargs.values()][0]
    if STORED_KEY in adapter and (manager := _loading_manager.get()) is not None:
        check_adapter(adapter, manager._adapter_manager.model.config)
    return from_dict(*args, **kwargs)
