"""Overriding the methods of one module instance, by giving it a subclass of its own class.

Unlike methods set on the instance, that follows the module into copies and replicas, and makes no reference
cycle that would keep a deleted model's memory.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import FunctionType, MethodType
from typing import Any, ClassVar, SupportsIndex

from torch import nn

from mrope.integrations.hf.internals import method_slot

Mixins = tuple[Any, ...]  # Subclasses of `Override`.
# transformers decorates its functions with those of the other two, such as `no_grad`.
_OWN_PACKAGES = ("transformers.", "kernels.", "torch.utils.")


class Override:
    """The base of our mixins. Each finds what it needs in `_mrope`, which is not a registered submodule."""

    _mixins: ClassVar[Mixins]
    _stock: ClassVar[Any]
    _arguments: ClassVar[tuple[str, ...]]  # Those of the stock `forward`, in order.
    optional: ClassVar[bool] = False  # Results stay right when someone's own method is called in its place.
    outlives_patch: ClassVar[bool] = False  # Its methods still work for whoever holds one after `unpatch`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `type(model)(config)` builds a new model, which nobody has patched.
        return cls._stock(*args, **kwargs) if args or kwargs else object.__new__(cls)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The subclass shares its name with the stock class, so pickle could not find it.
        return _blank, (self._mixins, self._stock), self.__getstate__()


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs`, with the positional arguments of a call of `forward` added under their names."""
    for index, value in enumerate(args):
        kwargs[module._arguments[index]] = value
    return kwargs


def stock_class(module: Any) -> Any:
    return module._stock if isinstance(module, Override) else type(module)


def outermost(module: nn.Module, kind: type) -> list[Any]:
    """The modules of that class in `module`, itself included, that lie inside no other."""
    if isinstance(module, kind):
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in outermost(child, kind)))


def instance_method(module: Any, name: str = "forward") -> Any:
    """What someone has put on the instance in place of the method of its class, or None.

    accelerate's wrapper does not count, since it calls that method.
    """
    found = module.__dict__.get(method_slot(module, name))
    return None if getattr(found, "__func__", None) is getattr(type(module), name) else found


def transformers_own(function: Any) -> Any:
    """`function` without the wrappers of others, or None if transformers' own is not beneath them."""
    if isinstance(function, nn.Module):  # The `kernels` package makes a module of a function.
        return function if type(function).__module__.startswith("transformers.") else None
    beneath = getattr(function, "__wrapped__", None)
    if beneath is not None and (own := transformers_own(beneath)) is not beneath:
        return own
    return function if defined_in(function, _OWN_PACKAGES) else beneath


def defined_in(function: Any, packages: tuple[str, ...]) -> bool:
    """`wraps` copies `__module__`, so the function's globals tell."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(packages)  # type: ignore[no-any-return]


def check_overridable(path: str, module: nn.Module, mixins: Mixins) -> None:
    """Refuse a module on which our methods would never run."""
    for mixin in mixins:
        for name in _methods(mixin):
            if not hasattr(stock_class(module), name):
                raise ValueError(
                    f"{path} must have the method {name}, which mrope overrides; "
                    "this release of transformers has none of that name"
                )
            if not mixin.optional:
                _check_not_on_instance(path, module, name)


def is_wrapped(module: Any) -> bool:
    """Whether someone has given the module a subclass of ours since, as sharding does."""
    return "_mixins" not in vars(type(module))


def check_restorable(path: str, module: Any) -> None:
    if is_wrapped(module):
        raise ValueError(
            f"{path} must be unpatched before it is sharded or parametrized; got {type(module).__name__}"
        )
    for name in (name for mixin in module._mixins if not mixin.outlives_patch for name in _methods(mixin)):
        _check_not_on_instance(path, module, name)  # It may hold one of our methods.


def _check_not_on_instance(path: str, module: Any, name: str) -> None:
    if (found := instance_method(module, name)) is not None:
        raise ValueError(f"{path}.{name} must be the method of its class; got {found!r:.80} on the instance")


def override(module: object, mixins: Mixins, context: object) -> None:
    """A module that has these mixins already only gets the new context."""
    if isinstance(module, Override) and module._mixins != mixins and not is_wrapped(module):
        restore(module)  # It was patched as a model of its own, and now is a part of one.
    vars(module)["_mrope"] = context
    if not isinstance(module, Override):
        _change_class(module, _subclass(mixins, stock_class(module)))


def restore(module: Any) -> None:
    _change_class(module, module._stock)
    del vars(module)["_mrope"]


@contextmanager
def all_or_nothing(objects: Iterable[Any]) -> Iterator[None]:
    """Give `objects` their classes and attributes back if the block is interrupted, by Ctrl-C too."""
    before = [(each, type(each), dict(vars(each))) for each in objects]
    try:
        yield
    except BaseException:
        for each, kind, attributes in before:
            object.__setattr__(each, "__class__", kind)
            vars(each).clear()
            vars(each).update(attributes)
        raise


def _methods(mixin: type) -> list[str]:
    # From Python 3.14, a class's annotations are a function among its members.
    members = vars(mixin).items()
    return [name for name, value in members if isinstance(value, FunctionType) and "annotate" not in name]


def _change_class(module: Any, new: Any) -> None:
    slot = method_slot(module, "forward")
    if slot in vars(module) and instance_method(module) is None:
        vars(module)[slot] = MethodType(new.forward, module)
    module.__class__ = new


@cache
def _subclass(mixins: Mixins, stock: Any) -> type:
    # transformers looks models up by class name and module, and writes the name into saved configs.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    subclass: Any = type(stock.__name__, (*mixins, stock), {**names, "_mixins": mixins, "_stock": stock})
    if any("forward" in vars(mixin) for mixin in mixins):
        subclass._arguments = _argument_names(stock)
        if hasattr(stock, "config_class"):  # `generate` and the Trainer choose what to pass by the signature.
            ours = subclass.forward
            subclass.forward = wraps(stock.forward)(lambda *args, **kwargs: ours(*args, **kwargs))
    return subclass  # type: ignore[no-any-return]


def _argument_names(stock: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _blank(mixins: Mixins, stock: type) -> object:
    return object.__new__(_subclass(mixins, stock))
