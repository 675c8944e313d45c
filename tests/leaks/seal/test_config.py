"""Test the git config parser and writer against git."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.fs.local import LocalFileSystem
from forgestore.git import config, discovery
from forgestore.git.repository import GitRepository
from tests.leaks.seal.repository_builder import run_git, run_git_raw, write_file
from tests.leaks.seal.support import use_recent_git

HEADERS = ["[a]", "[A.B]", '[a  "B\\"\\c"]', '[a ""]', "[a] [b]", "\ufeff[a]", "[a ]", "# \\"]
HEADERS += ['[ "b"]', "[]"]
VALUE_TOKENS = [*' \t\r;#=nx\u00e9"', '" ;"', '""', "\\\n", "\\\r\n", "\\t", '\\"', "\\\\", "\\"]
values = st.lists(st.sampled_from(VALUE_TOKENS), max_size=6).map("".join)
lines = st.tuples(st.sampled_from(HEADERS), st.sampled_from(["\nk =", " K-1=", "\r\nk"]), values)


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_recent_git(monkeypatch)  # older versions convert whitespace in values to spaces
        yield tmp_path_factory.mktemp("config") / "config"


def list_config_with_git(config_path):
    arguments = "config", "-lz", "--file", config_path
    output = run_git_raw(config_path.parent, *arguments, check=False).decode()
    if output.startswith("failed"):
        return None
    rows = (row.partition("\n") for row in output.split("\0")[:-1])
    return [(key, value if separator else "true") for key, separator, value in rows]


@given(st.lists(lines.map("".join), max_size=2).map("\n".join))
def test_config_is_parsed_and_written_like_git(config_path, text):
    write_file(config_path, text)
    if (expected := list_config_with_git(config_path)) is None:
        with pytest.raises(ValueError, match="malformed"):
            list(config.read_config_entries(LocalFileSystem(), str(config_path)))
    else:
        assert list(config.read_config_entries(LocalFileSystem(), str(config_path))) == expected
        settings = {key: value for key, value in expected if "." in key}
        write_file(config_path, config.encode_git_config(settings))
        assert dict(list_config_with_git(config_path)) == settings


def test_conditional_includes_match_git(tmp_path):
    repo = tmp_path / "Top/linked"
    url = "hasconfig:remote.*.url:https://"
    run_git(tmp_path, "init -q --template= Top/main")
    for command in ("commit -q --allow-empty -m A", f"worktree add -qb fix/a/b {repo}"):
        run_git(tmp_path / "Top/main", command)
    run_git(repo, "remote add origin https://example.invalid/a")
    conditions = ["onbranch:fix/", "onbranch:fix/*", "onbranch:**/b", "onbranch:fix/a/b/", "new:*"]
    conditions += ["gitdir:top/", "gitdir/i:top/", "gitdir:./worktrees/*", "gitdir:main/.git"]
    conditions += ["gitdir:Top/*/linked", "gitdir:Top/**/linked", f"{url}*", f"{url}*/**"]
    for index, condition in enumerate(conditions):
        write_file(tmp_path / f"{index}", f"[met]\nn{index} = 1\n")
        run_git(repo, "config", f"includeIf.{condition}.path", tmp_path / f"{index}")
    paths = discovery.locate_checkout(LocalFileSystem(), str(repo), ".git")
    settings = GitRepository(LocalFileSystem(), paths).settings
    included_settings = [f"{key} 1" for key in settings if key.startswith("met.")]
    assert included_settings == run_git(repo, "config --get-regexp ^met").splitlines()
