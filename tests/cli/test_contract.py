"""Tests for the CLI's contract with scripts: JSON keys, exit statuses and store selection."""

import base64
import json

import pytest

from forgestore_cli.main import forgestore
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image

JSON_KEYS_BY_COMMAND = {
    "init": "path",
    "add pool --prefix x": "revision added replaced unchanged",
    "check pool": "ok problems",
    "retire alpha -m why": "revision retired",
    "restore gamma": "revision",
    "pin v3 --sample 1 --seed 3 --exclude v2": "name revision tasks digest",
    "benches": "[] name revision tasks digest",
    "unpin v2": "name",
    "checkout v1 out --task beta": "revision tasks",
    "checkout v1 out --from remote": "revision tasks",
    "verify": "ok problems",
    "ls v1 --where split=train": "[] task_id digest harbor_digest state env_id",
    "show beta --at v1": "task_id digest history",
    "cat beta instruction.md": "content encoding",
    "log": "[] revision action campaign pipeline tasks note",
    "diff v1 main --patch": "added removed changed",
    "status": "tasks states bytes_held bytes_stored",
    "gc --dry-run": "dropped freed",
    "remote add nas far": "name url",
    "remote ls": "[] name url",
    "remote rm origin": "name url",
    "push origin": "revision bytes",
    "pull --bench v1 --all --theirs": "revision bytes",
    "--store new clone remote": "revision",
    "config user.name Ada": "key value",
    "image ls": "[] id source_id tags size unique",
    "image add app.tar": "revision images",
    "image save app:1 -o saved.tar": "id name path bytes",
    "add pool --image app:1": "revision added replaced unchanged image",
    "seal pool --in-place": "repositories applied",
    "audit": "verdict findings revision",
    "audit --target pool/beta/environment --task pool/beta": "verdict findings",
    "completion bash": "script",
    "runs add new.json": "added unmatched",
    "runs ls": "[] value attempted solved errors",
    "stats --by campaign --run old": "attempted solved errors",
    "compare old old": "changed",
    "overlap v1 main": "[] task_id matches",
    "report -o report.html": "path bytes",
    "export harbor v1 out": "revision tasks",
    "export task-forge out": "revision tasks",
    "import task-forge forge/tasks": "revision added replaced unchanged",
}


def test_every_command_has_expected_json_keys():
    engine_commands = {"build", "gate", "logs"}  # covered by tests/operations/jobs
    assert set(forgestore.commands) - engine_commands <= {
        word for command in JSON_KEYS_BY_COMMAND for word in command.split()
    }


@pytest.mark.parametrize("command", JSON_KEYS_BY_COMMAND)
def test_json_output_is_one_document_with_documented_keys(cli, populated_store, tmp_path, command):
    if "image" in command:
        make_image(tmp_path / "app.tar", [make_tar({"a": b"one"})], ["app:1"])
        cli("image", "add", "app.tar")
    for name in ("old", "new"):
        (tmp_path / f"{name}.json").write_text('{"task_id": "alpha", "status": "solved"}')
    if "old" in command or command == "runs ls":
        cli("runs", "add", "old.json")
    if "import" in command:
        cli("export", "task-forge", "forge")
    document = json.loads(cli(*command.split(), "--json").stdout)
    expected_keys = set(JSON_KEYS_BY_COMMAND[command].split())
    assert isinstance(document, list) == ("[]" in expected_keys)
    assert expected_keys - {"[]"} <= (document[0] if "[]" in expected_keys else document).keys()


@pytest.mark.parametrize("command", ["ls", "log", "benches", "remote ls", "image ls"])
def test_empty_listing_prints_empty_json_array(cli, command):
    cli("init")
    assert cli(*command.split(), "--json").stdout == "[]\n"
    assert cli(*command.split()).stdout == ""


def test_errors_have_message_and_hint_in_text_and_json(cli, populated_store):
    expected_statuses = {
        "add nowhere": 1,
        "retire nope -m why": 1,
        "restore alpha": 1,
        "pin v1 alpha": 1,
        "pin v3 --ids-from nowhere": 1,
        "pin v3 --ids-from pool": 1,
        "unpin v1": 1,
        "checkout v1 pool": 1,
        "checkout v1 pool/beta/task.toml/x": 1,
        "checkout v1 out --from nowhere": 1,
        "verify nowhere": 1,
        "ls nope": 1,
        "ls --where nope=1": 1,
        "cat alpha nope": 1,
        "pull --bench nope": 1,
        "push pool/beta/task.toml": 1,
        "clone remote": 1,
        "config nope": 1,
        "remote rm nope": 1,
        "--store pool init": 1,
        "--store nowhere status": 1,
        "ls --where nope": 2,
        "retire -m why": 2,
        "pin main": 2,
    }
    for command, status in expected_statuses.items():
        result = cli(*command.split(), status=status)
        assert (result.stdout, result.stderr[:7]) == ("", "error: "), command
        assert "\nhint: " in result.stderr, command
        assert json.loads(cli(*command.split(), "--json", status=status).stdout)["error"], command


@pytest.mark.parametrize(
    "command",
    [
        "nope",
        "add",
        "add pool --label x",
        "add pool --label x=1 --label x=2",
        "retire alpha",
        "pin v3 --seed 1",
        "pin v3 --sample 0",
        "pull --ours --theirs",
        "image add",
        "image save app:1",
        "image load",
    ],
)
def test_usage_error_exits_2(cli, command):
    assert "Usage:" in cli(*command.split(), status=2).stderr


def test_check_exits_1_and_verify_exits_3_and_both_list_problems(
    cli, populated_store, pool, tmp_path
):
    cli("checkout", "v1", "out")
    for task in (pool / "beta", tmp_path / "out" / "tasks" / "beta"):
        (task / "task.toml").write_text("= broken")
    for command, directory, status in [("check", "pool", 1), ("verify", "out", 3)]:
        result = cli("--store", "nowhere", command, directory, "--json", status=status)
        document = json.loads(result.stdout)
        assert document["ok"] is False
        assert [problem["path"][-14:] for problem in document["problems"]] == ["beta/task.toml"]


def test_store_is_selected_by_option_then_environment_then_discovery(cli, tmp_path, monkeypatch):
    def get_store_path(*options, **env):
        return json.loads(cli(*options, "status", "--json", env=env).stdout)["path"]

    assert "forgestore init" in cli("ls", status=1).stderr
    for name in (".forgestore", "a/.forgestore", "variable", "option"):
        cli("--store", name, "init")
    (tmp_path / "a" / "b").mkdir()
    monkeypatch.chdir(tmp_path / "a" / "b")
    environment_path = str(tmp_path / "variable")
    option_path = str(tmp_path / "option")
    discovered_path = str(tmp_path / "a" / ".forgestore")
    assert get_store_path() == get_store_path(FORGESTORE_STORE="") == discovered_path
    assert get_store_path(FORGESTORE_STORE=environment_path) == environment_path
    assert get_store_path("--store", option_path, FORGESTORE_STORE=environment_path) == option_path


def test_cat_outputs_binary_data_unchanged(cli, tmp_path):
    data = bytes(range(256))
    cli("init")
    cli("add", make_task(tmp_path / "t", {"blob": data}))
    assert cli("cat", "t", "blob").stdout_bytes == data
    assert base64.b64decode(json.loads(cli("cat", "t", "blob", "--json").stdout)["content"]) == data
