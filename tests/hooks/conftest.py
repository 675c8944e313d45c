"""Fixtures for the git hook tests."""

import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _user_environment(monkeypatch):
    """Put forgestore on PATH, and set git's author and committer."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "user")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "user@example.org")
