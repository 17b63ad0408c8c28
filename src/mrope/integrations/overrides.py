"""Overriding the methods of one module instance, by giving it a subclass of its own class.

Unlike methods set on the instance, that follows the module into copies and replicas, and makes no reference
cycle that would keep a deleted model's memory.
"""

import inspect
from functools import cache, wraps
from types import FunctionType, MethodType
from typing import Any, ClassVar, SupportsIndex

from torch import nn


class Override:
    """The base of our mixins. Each finds what it needs in `_mrope`, which is not a registered submodule."""

    _mixins_and_stock: ClassVar[tuple["Mixins", type]]
    hides_nothing: ClassVar[bool] = False  # Its methods always call those that they override.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The subclass shares its name with the stock class, so pickle could not find it.
        return _blank, self._mixins_and_stock, self.__getstate__()


Mixins = tuple[Any, ...]  # Subclasses of `Override`.


def check_overridable(name: str, module: nn.Module, mixins: Mixins) -> None:
    """Refuse to hide, or be hidden by, a method that someone has put in place of the stock one."""
    for method in _methods(mixins):
        if hasattr(module, method):
            _check_not_set_on_instance(name, module, method)
            origin = inspect.unwrap(getattr(type(module), method)).__module__
            if not origin.startswith("transformers."):
                raise ValueError(f"{name}.{method} must be transformers' own; got one from {origin}")


def check_restorable(name: str, module: Any) -> None:
    mixins, stock = module._mixins_and_stock
    if type(module) is not _subclass(mixins, stock):
        raise ValueError(
            f"{name} must be unpatched before it is sharded or parametrized; got {type(module).__name__}"
        )
    for method in _methods(mixins):
        _check_not_set_on_instance(name, module, method)


def override(module: object, mixins: Mixins, context: object) -> None:
    """A module that is overridden already only gets the new context."""
    stock: type = type(module)
    vars(module)["_mrope"] = context
    if not isinstance(module, Override):
        _change_class(module, _subclass(mixins, stock))


def restore(module: Any) -> None:
    _change_class(module, module._mixins_and_stock[1])
    del vars(module)["_mrope"]


def _methods(mixins: Mixins) -> list[str]:
    members = [vars(mixin) for mixin in mixins if not mixin.hides_nothing]
    return [name for found in members for name, value in found.items() if isinstance(value, FunctionType)]


def _check_not_set_on_instance(name: str, module: Any, method: str) -> None:
    found = vars(module).get(_forward_slot(module) if method == "forward" else method)
    if found is None or (method == "forward" and getattr(found, "__func__", None) is type(module).forward):
        return
    raise ValueError(f"{name}.{method} must be the method of its class; got {found!r:.80} on the instance")


def _change_class(module: Any, new: Any) -> None:
    slot = _forward_slot(module)
    if slot in vars(module) and getattr(vars(module)[slot], "__func__", None) is type(module).forward:
        vars(module)[slot] = MethodType(new.forward, module)
    module.__class__ = new


def _forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` on the instance, and keeps the method that it found under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


@cache
def _subclass(mixins: Mixins, stock: Any) -> type:
    # transformers looks models up by class name and module, and writes the name into saved configs.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    subclass: Any = type(stock.__name__, (*mixins, stock), {**names, "_mixins_and_stock": (mixins, stock)})
    if "forward" in _methods(mixins) and hasattr(stock, "generate"):
        # `generate` and the Trainer choose what to pass by the signature of `forward`.
        ours = subclass.forward
        subclass.forward = wraps(stock.forward)(lambda *args, **kwargs: ours(*args, **kwargs))
    return subclass  # type: ignore[no-any-return]


def _blank(mixins: Mixins, stock: type) -> object:
    return object.__new__(_subclass(mixins, stock))
