"""Imports run one way, from `cli` down to `spec`, and the public names are the documented ones."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mrope

PACKAGE = Path(mrope.__file__).parent
CORE = ["spec", "positions", "rotary", "schemes"]
# What each room may import besides itself: whole rooms, or single modules that hold only checks.
ALLOWED = {
    "spec": [],
    "positions": ["spec.numbers"],
    "rotary": ["spec"],
    "schemes": ["spec", "positions"],
    "integrations": CORE,
    "analysis": CORE,
    "study": [*CORE, "analysis"],
    "cli": [*CORE, "integrations", "analysis", "study"],
}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/*.py"))


def names_used(source, package):
    """Every dotted name that `source` imports, at any depth, or reads from `mrope` itself."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level):
                origin = resolve_name("." * level + (module or ""), package)
                yield from (f"{origin}.{each.name}" for each in names)
            case ast.Attribute(ast.Name("mrope"), name):
                yield f"mrope.{name}"


def strays(source, package):
    room = package.split(".")[1]
    ours = (name.removeprefix("mrope.") for name in names_used(source, package) if name.startswith("mrope."))
    allowed = tuple(f"{each}." for each in [room, *ALLOWED[room]])
    return [name for name in ours if not f"{mrope._ROOM_OF.get(name, name)}.".startswith(allowed)]


@pytest.mark.parametrize("room", sorted({module.parts[0] for module in MODULES}))
def test_a_room_imports_only_from_below(room):
    found = [
        (str(module), name)
        for module in MODULES
        if module.parts[0] == room
        for name in strays((PACKAGE / module).read_text("utf-8"), ".".join(["mrope", *module.parts[:-1]]))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import mrope.schemes.sources",
        "from mrope.schemes import load",
        "from ..schemes import load",
        "from mrope import load",
        "import mrope; mrope.load('flux')",
        "def late():\n    from mrope import schemes",
    ],
)
def test_each_way_to_import_upward_is_seen(source):
    assert len(strays(source, "mrope.rotary")) == 1
    assert strays(source, "mrope.analysis") == []


def test_every_public_name_is_in_the_reference():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)[(`]", page))
    assert [name for name in mrope.__all__ if name not in listed] == []
