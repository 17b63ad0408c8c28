import tomllib
from pathlib import Path

from mrope.cli.app import main


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"mrope {project['version']}\n"
