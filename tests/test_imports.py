"""Imports run one way and form no cycle, and the public names are the documented ones."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mrope

ROOT = Path(mrope.__file__).parent
CORE = ["spec", "positions", "rotary", "schemes"]
# What each package may import besides itself: whole packages, or single modules that hold only checks.
ALLOWED = {
    "spec": [],
    "positions": ["spec.numbers"],
    "rotary": ["spec"],
    "schemes": ["spec", "positions"],
    "integrations": [*CORE, "analysis.footage"],
    "analysis": CORE,
    "verification": [*CORE, "analysis"],
    "experiments": [*CORE, "integrations", "analysis"],
    "conversion": [*CORE, "integrations", "analysis", "experiments"],
    "evaluation": [*CORE, "integrations", "analysis", "experiments"],
    "study": [*CORE, "analysis", "experiments"],
    "cli": [
        *CORE,
        "integrations",
        "analysis",
        "verification",
        "experiments",
        "study",
        "conversion",
        "evaluation",
    ],
}
MODULES = sorted(path.relative_to(ROOT) for path in ROOT.glob("*/**/*.py"))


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
    top = package.split(".")[1]
    ours = (name.removeprefix("mrope.") for name in names_used(source, package) if name.startswith("mrope."))
    allowed = tuple(f"{each}." for each in [top, *ALLOWED[top]])
    return [name for name in ours if not f"{mrope._MODULE_OF.get(name, name)}.".startswith(allowed)]


@pytest.mark.parametrize("top", sorted({module.parts[0] for module in MODULES}))
def test_a_package_imports_only_from_below(top):
    found = [
        (str(module), name)
        for module in MODULES
        if module.parts[0] == top
        for name in strays((ROOT / module).read_text("utf-8"), ".".join(["mrope", *module.parts[:-1]]))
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


def files_imported(source, package):
    """The files of ours that `source` imports, also inside functions and for type checking."""
    for name in names_used(source, package):
        if name.startswith("mrope."):
            name = name.removeprefix("mrope.")
            parts = mrope._MODULE_OF.get(name, name).split(".")
            stems = (Path(*parts[:end]) for end in range(len(parts), 0, -1))
            files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
            yield from [file for file in files if file in MODULES][:1]


def import_cycle(sources):
    graph = {
        file: set(files_imported(text, ".".join(["mrope", *file.parts[:-1]])))
        for file, text in sources.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [file.as_posix() for file in error.args[1]]
    return []


def sources_in(top):
    return {file: (ROOT / file).read_text("utf-8") for file in MODULES if file.parts[0] == top}


@pytest.mark.parametrize("top", ALLOWED)
def test_no_files_import_each_other(top):
    # Imports between packages run one way, so a cycle could only lie within one.
    assert import_cycle(sources_in(top)) == []


@pytest.mark.parametrize(
    "source",
    [
        "from mrope.spec.scaling import YaRN",
        "def late():\n    from . import scaling",
        "if TYPE_CHECKING:\n    import mrope.spec.scaling",
        "import mrope; mrope.YaRN",
    ],
)
def test_each_way_to_close_a_cycle_is_seen(source):
    assert "spec/numbers.py" in import_cycle(sources_in("spec") | {Path("spec/numbers.py"): source})


def test_every_public_name_is_in_the_reference():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)[(`]", page))
    assert [name for name in dir(mrope) if name not in listed] == []
