import os
import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _own_folder_and_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(os.environ, COLUMNS="200"):
        os.environ.pop("FORCE_COLOR", None)
        yield
