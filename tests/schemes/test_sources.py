"""Files, folders and hub ids."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import mrope

CONFIG = {"model_type": "qwen3_vl", "_name_or_path": "模型", "text_config": {"rope_theta": 1234.0}}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)
EXPECTED = mrope.load(CONFIG)


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, timeout=20
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_folder_or_its_file(tmp_path):
    (tmp_path / "config.json").write_bytes(TEXT.encode())
    assert mrope.load(tmp_path, revision="main") == EXPECTED  # As in transformers.
    for source in (tmp_path, str(tmp_path), tmp_path / "config.json", EXPECTED):
        assert mrope.load(source) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "config.json").write_text(TEXT, encoding=encoding, newline=newline)
    assert mrope.load(tmp_path) == EXPECTED


def test_a_checkpoint_on_disk_outranks_a_preset_but_another_folder_does_not(tmp_path, monkeypatch):
    preset = mrope.load("qwen3-vl")
    monkeypatch.chdir(tmp_path)
    Path("qwen3-vl").mkdir()
    assert mrope.load("qwen3-vl") == preset
    Path("qwen3-vl/config.json").write_bytes(TEXT.encode())
    assert mrope.load("qwen3-vl") == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (TEXT.encode()[:-9], "cut short"),
        (b"\x80\x02binary", "not JSON"),
        (b" " * 2**24 + b"{}", "too large"),
        (b"[" * 200_000, "nested too deeply"),
        (b"[1]", "JSON object"),
        (b"{}", "model_type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(tmp_path, content, cause):
    (tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"broken\.json: .*{cause}"):
        mrope.load(tmp_path / "broken.json")


@pytest.mark.parametrize("source", ["qwen3vl", "", "runs/config.json", "./runs/a", "a\0b", Path("runs/a")])
def test_a_missing_path_lists_the_presets(source):
    with pytest.raises(ValueError, match=r"no file or folder .*qwen3-vl"):
        mrope.load(source)


def test_a_folder_without_a_config(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json"):
        mrope.load(tmp_path)


@pytest.mark.parametrize("source", [None, 3, b"qwen3", ["qwen3"]])
def test_other_types(source):
    with pytest.raises(ValueError, match="source must be"):
        mrope.load(source)


@pytest.mark.parametrize(
    ("source", "revision", "fetched"),
    [
        ("owner/model", None, None),
        ("owner/model", "v1.0", "v1.0"),
        ("owner/model@refs/pr/17", None, "refs/pr/17"),
        ("owner/model@abc", "abc", "abc"),
    ],
)
def test_a_hub_id_fetches_only_the_config_of_its_revision(tmp_path, monkeypatch, source, revision, fetched):
    files, asked = {("owner/model", "config.json", fetched): tmp_path / "fetched"}, []
    (tmp_path / "fetched").write_bytes(TEXT.encode())
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", asked.append)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *name, revision: str(files[*name, revision])
    )
    assert mrope.load(source, revision=revision) == EXPECTED
    assert asked[0].endswith(f"/owner/model/resolve/{quote(fetched or 'main', safe='')}/config.json")


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/model@a", "b", "names a revision already"),
        ("owner/model", "../a", "revision must be"),
        ("owner/model", 3, "revision must be"),
        ("owner/model@", None, "neither a hub id"),
        ("qwen3", "main", "needs a hub id; got the preset"),
        (CONFIG, "main", "needs a hub id; got dict"),
    ],
)
def test_a_revision_that_means_nothing_is_refused(source, revision, message):
    with pytest.raises(ValueError, match=message):
        mrope.load(source, revision=revision)


def test_a_hub_id_without_the_hub_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"mrope\[hf\]"):
        mrope.load("owner/model")


def test_an_unreachable_hub_is_reported_at_once_unless_the_config_is_cached(tmp_path):
    cached, commit = tmp_path / "models--owner--cached", "a" * 40
    for name, content in (("refs/main", commit), (f"snapshots/{commit}/config.json", TEXT)):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_bytes(content.encode())
    code = f"""
import mrope, pytest
assert mrope.load("owner/cached") == mrope.load({CONFIG!a})
assert mrope.load("owner/cached@{commit}") == mrope.load("owner/cached")
pytest.raises(ValueError, mrope.load, "owner/cached", revision="other").match("at the revision 'other'")
print(pytest.raises(ValueError, mrope.load, "owner/other").value)
"""
    with socket.socket() as deaf:  # Bound but not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        message = run_python(
            code,
            HF_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}",
            HF_HOME=str(tmp_path),
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_OFFLINE="0",
            HF_HUB_ETAG_TIMEOUT="10",  # An inherited one can be too large for the HTTP client's selector.
            no_proxy="127.0.0.1",
        )
    assert "could not be fetched from the hub (ConnectError" in message


def test_heavy_libraries_load_only_when_needed(tmp_path):
    code = f"""
import sys, mrope
def loaded(): return [name for name in ("numpy", "torch", "numba", "transformers") if name in sys.modules]
mrope.load("qwen3-vl").variant("circlerope").save({str(tmp_path / "scheme.json")!r})
scheme = mrope.load({str(tmp_path / "scheme.json")!r})
print(loaded())
scheme.positions({{"input_ids": [1, 2]}})
print(loaded())
"""
    assert run_python(code).splitlines() == ["[]", "['numpy', 'torch']"]
