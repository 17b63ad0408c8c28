"""The commands as a user meets them: what is printed where, and the status."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import mrope
from mrope.cli.app import main
from mrope.schemes.presets import PRESETS
from tests.verification.ports import CHUNKED, INTERLEAVED, answer_probe, chunked, place

COMMANDS = ["inspect", "compare", "positions", "explain", "verify", "bench", "study", "convert", "evaluate"]
ROPE = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
CONFIG = json.dumps({"model_type": "qwen3_vl", "text_config": {"rope_parameters": ROPE}}, indent=1)


@pytest.fixture
def run(capsys):
    def run(line, *more, status=0):
        assert main([*shlex.split(line), *more]) == status
        out, err = capsys.readouterr()
        if status != 2:
            return out
        assert out == ""
        assert re.fullmatch(r"mrope: [^\n]+\n", err)
        return err

    return run


def rows(output):
    return [line.split() for line in output.splitlines()]


def python(*arguments, **settings):
    environment = {**os.environ, "PYTHONPATH": str(Path(mrope.__file__).parents[1]), **settings}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help(run, command):
    assert "--json" in run(f"{command} --help")
    assert f"\n  {command} " in run("")


def test_light_commands_import_nothing_heavy():
    script = """
import sys
from mrope.cli.app import main
for line in ("--help", "verify --help", "inspect qwen3-vl", "compare qwen2-vl qwen3-vl --json", "explain"):
    assert main(line.split()) == 0
sys.exit(sorted({"torch", "numpy", "numba", "matplotlib", "transformers"} & set(sys.modules)) or 0)
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_module_runs_on_a_terminal_without_unicode():
    Path("配置.json").write_text(CONFIG)
    result = python("-m", "mrope", "inspect", "配置.json", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("\\u914d\\u7f6e.json: interleaved")
    assert python("-m", "mrope", "inspect").returncode == 2


def test_inspect(run):
    output = run("inspect qwen2.5-vl")
    assert [CHUNKED] in rows(output)
    assert ["t", "16", "6.28", "160", "160", "to", "5,063,256", "(31,623x)"] in rows(output)
    assert "80 s of video" in output
    assert json.loads(run("inspect qwen2.5-vl --json"))["bands"][2]["shortest"] == pytest.approx(
        35_333, abs=1
    )
    assert ["h" * 20 + "w" * 20] in rows(run("inspect qwen2.5-vl --vision"))


def test_the_strip_is_coloured_on_a_terminal(run):
    os.environ.update(FORCE_COLOR="1", COLORTERM="truecolor", TERM="xterm", NO_COLOR="")
    assert len(set(re.findall(r"48;2;(\d+;\d+;\d+)m[thw]", run("inspect qwen3-vl")))) == 3


def test_compare(run):
    output = run("compare qwen2.5-vl qwen3-vl")
    assert [row for row in rows(output) if row in ([CHUNKED], [INTERLEAVED])] == [[CHUNKED], [INTERLEAVED]]
    assert "43 of 64 pairs read another axis" in output
    assert json.loads(run("compare qwen3-vl qwen3-vl --json"))["differences"] == [[], []]
    assert json.loads(run("compare qwen2 qwen3 --json"))["models"] == ["qwen2", "qwen3"]


def test_positions(run):
    output = run("positions qwen3-vl 2 grid:2x3 2")
    assert ["grid:2x3", "image", "2x3", "6", "2", "2..3", "2..4"] in rows(output)
    assert "Next position 7, delta -3." in output
    assert json.loads(run("positions qwen3-omni grid:2x1x1 1 --fps 4 --json"))["next"] == 8.5


def test_explain(run):
    assert "Result: [0.5403, 0.8415, 1.9514, 1.0917, -0.0065, 3.0000]" in run("explain")
    pairs = json.loads(run("explain qwen3-vl --position 5,9,12 --json"))["turns"]
    assert [round(pair["angle"] / pair["frequency"]) for pair in pairs[:3]] == [5, 9, 12]
    assert "Result: [-0.4161, 0.9093]" in run("explain --vector 1,0 --position 2")


def test_verify_a_function_in_the_current_folder(run):
    Path("chatty_port.py").write_text("from tests.verification.ports import *\nprint('loaded')")
    run("verify qwen3-vl --function chatty_port:correct --dtype bfloat16")
    assert "chunked where the model is interleaved" in run(
        "verify qwen3-vl --function chatty_port:chunked", status=1
    )
    del sys.modules["chatty_port"]
    report = json.loads(run("verify qwen2.5-vl --positions chatty_port:place --json"))
    assert (report["ok"], report["faults"]) == (True, [])


def test_verify_transformers(run):
    assert "transformers" in run("verify qwen3-vl")


def test_verify_through_files(run):
    run("verify qwen3-vl --write-probe in.safetensors")
    save_file({"y": chunked(**load_file("in.safetensors"))}, "out.safetensors")
    report = json.loads(
        run("verify qwen3-vl --probe in.safetensors --outputs out.safetensors --json", status=1)
    )
    assert [fault["cause"] for fault in report["faults"]] == ["allocation"]


def test_verify_positions_through_files(run):
    assert "long_video" in run("verify qwen2.5-vl --write-position-probe in.safetensors")
    save_file(answer_probe(load_file("in.safetensors"), place), "out.safetensors")
    output = run("verify qwen2.5-vl --probe in.safetensors --outputs out.safetensors")
    assert re.search("Not checked:.*left-padded.*decoding offsets.*No fault found", output, re.DOTALL)
    assert "--heads has no use" in run(
        "verify qwen2-vl --write-position-probe a.safetensors --heads 2", status=2
    )


def test_a_config_that_engines_read_differently_gets_a_warning(run):
    for name, more in (("bare", {}), ("stated", {"mrope_interleaved": True})):
        rope = {"mrope_section": [24, 20, 20], "rope_theta": 5e6, **more}
        config = {"model_type": "qwen3_vl", "text_config": {"rope_parameters": rope}}
        Path(f"{name}.json").write_text(json.dumps(config))
    for line in (
        "inspect {}",
        "compare qwen3-vl {}",
        "verify {} --function tests.verification.ports:correct",
    ):
        output = " ".join(run(line.format("bare.json")).split())
        assert re.search(r"Warning for bare\.json: .*vLLM runs it chunked", output)
        assert "nothing changes" not in output
        assert "Warning" not in run(line.format("stated.json"))
    assert len(json.loads(run("inspect bare.json --json"))["warnings"]) == 1
    assert "Warning" not in run("inspect bare.json --vision")


def test_bench(run, capsys):
    line = "bench qwen3-vl --tokens 2 --dtype float32 --no-compiled --seconds 0.001"
    output = run(line)
    assert "norm + rotate; 32 + 8 heads of 128 in float32" in output
    assert json.loads(run(line, "--json"))["caveat"] in " ".join(output.split())
    os.environ.update(FORCE_COLOR="1", TERM="xterm")
    main(line.split())
    assert "2 tokens: timing" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["inspect qwen3-vl", "compare qwen2-vl flux --figure frame", "positions qwen3-vl 2 grid:2x3"]
)
def test_a_plot_replaces_a_file_only_when_forced(run, line):
    Path("plot.svg").write_text("mine")
    assert "--force" in run(line, "--plot", "plot.svg", status=2)
    assert Path("plot.svg").read_text() == "mine"
    run(line, "--plot", "plot.svg", "--force")
    assert "</svg>" in Path("plot.svg").read_text()


def variants():
    scheme = mrope.load("qwen2.5-vl")
    yield scheme.variant("mhrope", kv_heads=8)
    yield from map(scheme.variant, ("hope", "circlerope", "v2pe"))
    yield mrope.Scheme(mrope.Spec.plain(8, scaling=mrope.Dynamic(2, 64)))


@pytest.mark.parametrize("model", [*PRESETS, *variants()], ids=lambda model: str(model)[:13])
def test_all_that_load_returns_can_be_shown(run, model):
    spec = mrope.load(model).text
    if not isinstance(model, str):
        model.save(model := "scheme.json")
    assert f"{len(spec.axes)} pairs in {spec.head_dim} channels" in run("inspect", model)
    assert model in run("compare qwen3-vl-2b", model)
    assert len(json.loads(run("explain --json", model))["result"]) == spec.head_dim
    parts = ["3", "grid:2x3", "1"] if mrope.load(model).rule else ["10"]
    assert "10 tokens. Next position" in run("positions", model, *parts)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\n"), ("utf-8", "\r\n")])
def test_a_configs_encoding_changes_nothing(run, encoding, newline):
    Path("config.json").write_text(CONFIG, encoding, newline=newline)
    assert run("inspect config.json --json") == run("inspect qwen3-vl --json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "empty"), (CONFIG[:-9], "cut short"), (" " * (2**24 + 1), "too large"), ("[" * 10**5, "nested")],
    ids=lambda value: value[:9],
)
def test_a_broken_config_names_its_cause(run, content, cause):
    Path("config.json").write_text(content)
    assert cause in run("inspect config.json", status=2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspekt", "No such command"),
        ("inspect", "Missing argument"),
        ("inspect qwen3-vl --length many", "--length"),
        ("inspect missing.json", "no file or folder"),
        ("inspect qwen3-vl --plot plot.jpg", "must end in .png or .svg"),
        ("inspect qwen3-vl --plot nowhere/plot.png", "a folder that exists"),
        ("inspect qwen3-vl --figure frame", "needs --plot"),
        ("compare qwen3-vl", "2 to 8 models"),
        ("positions qwen3-vl photo.jpg", "no such file"),
        ("explain --vector 1;2", "joined by commas"),
        ("explain --vector 1,2,3", "vector must hold an even count"),
        ("verify qwen3-vl --function rotate", "module:function"),
        ("verify qwen3-vl --function absent:rotate", "No module named 'absent'"),
        ("verify qwen3-vl --function math:sqrt", "the function failed"),
        ("verify qwen3-vl --outputs out.safetensors", "go together"),
        ("verify qwen3-vl --write-probe in.safetensors --dtype float16", "--dtype has no use"),
        ("bench qwen3-vl --tokens 1.5", "must be integers"),
    ],
)
def test_bad_input_gets_one_line(run, line, cause):
    assert cause in run(line, status=2)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("absent", "line", "extra"),
    [
        ("matplotlib.axes", "inspect qwen3-vl --plot plot.png", "mrope[plot]"),
        ("transformers", "verify qwen3-vl", "mrope[hf]"),
        ("transformers", "positions qwen3-vl image:64x64", "mrope[hf]"),
        ("transformers", "positions qwen3-vl video:64x64:2s", "mrope[hf]"),
    ],
)
def test_a_missing_extra_is_named(run, monkeypatch, absent, line, extra):
    monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delitem(sys.modules, "mrope.analysis.plots", raising=False)
    monkeypatch.delattr("mrope.analysis.plots", raising=False)
    assert extra in run(line, status=2)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no control characters in names")
def test_a_users_text_stays_text(run):
    name, shown = "[red]:smile:$x^$\x1b[2J\n.json", "[red]:smile:$x^$\\x1b[2J\\n.json"
    Path(name).write_text(CONFIG)
    assert shown in run("inspect", name, "--plot", "plot.png")
    assert run("compare qwen2-vl", name).count(shown) == 6
    Path(name).write_text(json.dumps({"model_type": "[/bold]\x1b[2J"}))
    assert re.search(re.escape(shown) + r".*\[/bold\]\\x1b\[2J", run("inspect", name, status=2))
