"""Tests specific to the Hub backend: commits, limits, links, the dataset card and the manifest."""

import json
import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from forgestore import Store
from forgestore.base import retry
from forgestore.base.retry import TransientError
from forgestore.errors import ForgestoreError
from forgestore.operations.query import markdown
from forgestore.operations.sync.dataset_readme import BEGIN_MARKER, END_MARKER, update_readme
from forgestore.remote.backends.huggingface import client
from forgestore.remote.backends.huggingface.backend import (
    MAX_PENDING_FILES,
    DatasetCard,
    HubBackend,
)
from forgestore.remote.backends.huggingface.files import get_sharded_path
from tests.helpers.common import make_task, run_cli
from tests.remote import hub as hub_service
from tests.remote.hub_server import DEFAULT_ATTRIBUTES
from tests.remote.proxy import FaultProxy
from tests.remote.servers import find_free_port

HEAD_NAME = "heads/000000000001"
USER_README = """\
---
# chosen by the team
license: "mit"
configs:
- config_name: default
  data_files: notes.csv
---
# Our pool

Above.
"""


@pytest.fixture(scope="module")
def _shared_service(tmp_path_factory):
    with hub_service.start_service(tmp_path_factory.mktemp("hub")) as service:
        yield service


@pytest.fixture
def service(_shared_service, monkeypatch):
    for name, value in _shared_service.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.001)
    _shared_service.proxy.reset_state()
    _shared_service.server.intercept = lambda method, path: None
    return _shared_service


@pytest.fixture
def hub(service):
    backend = HubBackend(service.create_url())
    backend.prepare_for_writes()
    service.proxy.reset_state()
    return backend


def run_before_commit(service, action):
    """Run `action` once, just before the next commit, when the client has finished reading."""
    actions = [action]
    service.server.intercept = lambda method, path: (
        actions.pop()() if "/commit/" in path and actions else None
    )


def parse_front_matter(text):
    return huggingface_hub.RepoCard(text).data.to_dict()


def test_new_dataset_is_private_and_push_makes_few_commits(service, store, pool):
    url = service.create_url()
    store.add(pool)
    store.push(url)
    dataset = service.get_dataset(url)
    assert dataset.private
    _, attributes, content, head = dataset.commits.values()
    assert attributes[".gitattributes"].data.startswith(DEFAULT_ATTRIBUTES + b"*.pack filter=lfs")
    assert head.keys() - content.keys() >= {
        get_sharded_path(HEAD_NAME),
        "README.md",
        "MANIFEST.jsonl",
    }
    for change, expected_commits in [
        (lambda: None, 0),
        (lambda: store.pin("v1"), 1),
        (lambda: store.add(make_task(pool / "delta")), 2),
    ]:
        initial_count = len(dataset.commits)
        change()
        store.push(url)
        assert len(dataset.commits) - initial_count == expected_commits


def test_user_gitattributes_are_preserved_and_gitignore_is_ignored(service, store, pool, tmp_path):
    url = service.create_url()
    dataset = service.server.create_dataset(url.removeprefix("hf://datasets/"), private=False)
    service.commit_file(url, ".gitattributes", b"*.bin filter=lfs\r\n*.x -text")
    service.commit_file(url, ".gitignore", b"*.idx\nheads\n*.jsonl\n")
    store.add(pool)
    store.push(url)
    assert dataset.read_text(".gitattributes").startswith("*.bin filter=lfs\r\n*.x -text\n*.pack ")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_TOKEN")
        assert b"alpha" in Store.clone(url, tmp_path / "clone").cat("alpha", "instruction.md")


def test_push_does_not_replace_unrelated_manifest(service, store, pool):
    url = service.create_url()
    dataset = service.server.create_dataset(url.removeprefix("hf://datasets/"), private=False)
    service.commit_file(url, "MANIFEST.jsonl", b"{}\n")
    store.add(pool)
    with pytest.raises(ForgestoreError, match="would replace its MANIFEST"):
        store.push(url)
    assert len(dataset.commits) == 2


def test_many_files_are_committed_in_batches_and_listed_in_pages(service, hub, monkeypatch):
    def put_pack_and_index(index):
        hub.put_file(f"packs/{index:02}a.pack", [b"pack"])
        hub.put_file(f"packs/{index:02}a.idx", [b"index"])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(put_pack_and_index, range(52)))
    dataset = service.get_dataset(hub.url)
    assert len(dataset.files) == 1 + MAX_PENDING_FILES
    assert all(path.replace(".idx", ".pack") in dataset.files for path in dataset.files)
    hub.publish_files()
    monkeypatch.setattr(service.server, "page_size", 60)
    service.proxy.reset_state()
    assert len(hub.list_sizes("packs")) == 104
    assert len(service.proxy.log) == 3


def test_sharded_directories_stay_below_entry_limit():
    directories = [
        get_sharded_path(f"heads/{index:012}").rpartition("/")[0] for index in range(3000)
    ]
    assert max(map(directories.count, set(directories))) == 1000
    assert get_sharded_path(f"packs/{'ab' * 32}.pack").startswith("packs/ab/")


def test_range_read_needs_one_request_until_link_expires(service, hub, monkeypatch):
    data = random.Random(0).randbytes(17 << 20)  # large enough for a multipart upload
    hub.put_file("packs/ab.pack", [data[:5], b"", data[5:]])
    hub.publish_files()
    service.proxy.reset_state()
    offsets = range(1, len(data), 1 << 20)
    with ThreadPoolExecutor(8) as executor:
        chunks = list(
            executor.map(lambda offset: hub.read_range("packs/ab.pack", offset, 9), offsets)
        )
    assert chunks == [data[offset : offset + 9] for offset in offsets]
    assert len(service.proxy.log) == len(offsets) + 1
    monkeypatch.setattr(service.server, "signing_key", "second")
    assert hub.read_range("packs/ab.pack", len(data) - 2, 9) == data[-2:]
    assert hub.read_range("packs/ab.pack", len(data), 9) == b""
    with pytest.raises(FileNotFoundError):
        hub.read_range("packs/cd.pack", 1, 9)


def test_read_is_correct_when_server_ignores_range(service, hub):
    data = random.Random(0).randbytes(300_000)
    service.server.intercept = lambda method, path: (200, {}, data)
    assert hub.read_range("packs/ab.pack", 100_000, 70_000) == data[100_000:170_000]


def test_truncated_file_is_repaired_by_new_upload(service, hub):
    for _ in range(2):
        service.corrupt_file(hub.url, "packs/ab.pack", b"wh")
        assert hub.read_range("packs/ab.pack", 1, 9) == b"h"
        hub.put_file("packs/ab.pack", [b"whole"])
        hub.publish_files()
        assert hub.read_range("packs/ab.pack", 1, 9) == b"hole"
        hub = HubBackend(hub.url)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_backend_works_in_parent_and_child_after_fork(hub):
    assert hub.create_file(HEAD_NAME, b"head")
    if not (child_pid := os.fork()):
        try:
            os._exit(hub.read_range(HEAD_NAME, 0, 9) != b"head")
        finally:
            os._exit(1)
    assert hub.read_range(HEAD_NAME, 0, 9) == b"head"
    assert os.waitpid(child_pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("concurrent_name", "data", "expected_created"),
    [("packs/ab.pack", b"x", True), (HEAD_NAME, b"theirs", False), (HEAD_NAME, b"ours", False)],
)
def test_concurrent_commit_fails_create_only_for_same_name(
    service, hub, concurrent_name, data, expected_created
):
    run_before_commit(service, lambda: service.corrupt_file(hub.url, concurrent_name, data))
    assert hub.create_file(HEAD_NAME, b"ours") == expected_created
    assert hub.read_range(HEAD_NAME, 0, 9) == (b"ours" if expected_created else data)
    assert not HubBackend(hub.url).create_file(HEAD_NAME, b"ours")


def test_head_is_not_committed_twice_after_dropped_response(service, hub):
    hub.put_file("history/ab.pack", [b"history"])
    service.proxy.fault = lambda request: "500" if "/commit/" in request.path else None
    assert not retry.call_with_retry(hub.create_file, HEAD_NAME, b"head")
    hub.publish_files()
    assert hub.list_sizes("history") == {"ab.pack": 7}
    assert len(service.get_dataset(hub.url).commits) == 3


def test_revision_not_found_is_not_treated_as_missing_file(service, hub):
    assert hub.create_file(HEAD_NAME, b"first")
    not_found_response = 404, {"X-Error-Code": "RevisionNotFound"}, b""
    service.server.intercept = lambda method, path: (
        not_found_response if "/resolve/" in path else None
    )
    with pytest.raises(ForgestoreError, match="404"):
        hub.create_file(HEAD_NAME, b"second")
    assert service.get_dataset(hub.url).read_text(get_sharded_path(HEAD_NAME)) == "first"


@pytest.mark.parametrize("step", ["/preupload/", "/batch", "/storage/"])
@pytest.mark.parametrize("fault", ["refuse", "cut"])
def test_client_does_not_retry(service, hub, step, fault):
    service.proxy.fault = lambda request: fault if step in request.path else None
    with pytest.raises(TransientError):
        hub.put_file("packs/ab.pack", [f"{step}{fault}".encode()])
    assert sum(step in request.path for request in service.proxy.log) == 1


@pytest.mark.parametrize(
    "header", [{"Retry-After": "77"}, {"RateLimit": '"api";r=0;t=77'}], ids=str
)
def test_retry_delay_from_headers_is_propagated(service, hub, header):
    service.server.intercept = lambda method, path: (429, header, b"")
    with pytest.raises(TransientError) as exc_info:
        hub.list_sizes("packs")
    assert exc_info.value.retry_after == 77


def test_unreachable_or_unresponsive_hub_raises_transient_error(service, hub, monkeypatch):
    monkeypatch.setitem(client._TIMEOUT_SECONDS, "read", 0.05)
    with service.server.lock, pytest.raises(TransientError, match="Timeout"):
        hub.list_sizes("packs")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(TransientError, match=r"refused|Connect"):
        hub.list_sizes("packs")


def test_token_never_reaches_other_hosts_or_errors(service, hub, monkeypatch):
    with closing(FaultProxy(service.server.port)) as other_proxy:
        monkeypatch.setattr(service.server, "storage_url", other_proxy.url)
        hub.put_file("packs/ab.pack", [b"elsewhere"])
        hub.publish_files()
        chunks = [hub.read_range("packs/ab.pack", offset, 2) for offset in (0, 1, 2)]
        assert chunks == [b"el", b"ls", b"se"]
        monkeypatch.setattr(service.server, "url", other_proxy.url)
        monkeypatch.setattr(service.server, "page_size", 1)
        hub.list_sizes("packs")
    assert any("cursor" in request.path for request in other_proxy.log)
    assert service.secret not in repr(other_proxy.log)
    echo_response = 403, {"X-Error-Message": f"{service.secret} may only read"}, b""
    service.server.intercept = lambda method, path: echo_response
    with pytest.raises(ForgestoreError, match=r"403: \*\*\* may only read"):
        hub.prepare_for_writes()


def test_client_prints_nothing_and_sends_no_telemetry(service, store, pool):
    store.add(pool)
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "0", "AI_AGENT": "some"}
    for _ in range(2):  # the second time, the Hub already has the objects
        assert run_cli("--store", store.path, "push", service.create_url(), env=env).stderr == ""
    assert "agent/" not in repr(service.proxy.log)
    assert "agent-harnesses" not in repr(service.proxy.log)


def test_global_client_settings_are_restored(hub):
    assert logging.getLogger("huggingface_hub").level < logging.CRITICAL
    assert not huggingface_hub.get_session().event_hooks["response"]


def test_manifest_is_flat_and_has_verdicts_but_no_solution(service, store, pool):
    make_task(pool / os.fsdecode(b"odd \xff#"), metadata='answer = "forty-two"')
    store.add(pool, labels={"team": "a"})
    store.add(make_task(pool / "delta"), campaign="spring")
    store.retire(["beta"], note="too easy")
    store.push(url := service.create_url())
    text = service.get_dataset(url).read_text("MANIFEST.jsonl")
    rows = {row["task_id"]: row for row in map(json.loads, text.splitlines())}
    assert list(rows) == ["alpha", "delta", "gamma", "odd \\udcff#"]
    (types,) = {tuple((key, type(value)) for key, value in row.items()) for row in rows.values()}
    assert {value_type for _, value_type in types} == {str, int}
    task = store.ls()[0]
    assert (rows["alpha"]["digest"], rows["alpha"]["verdict"]) == (task.digest, task.verdict)
    assert (rows["alpha"]["gate"], rows["delta"]["campaign"]) == ("ungated", "spring")
    assert json.loads(rows["alpha"]["labels"]) == {"team": "a"}
    assert "answer" not in text and "forty-two" not in text


def test_card_is_updated_and_preserves_user_text(service, hub, store, pool):
    url = hub.url
    dataset = service.get_dataset(hub.url)
    service.commit_file(url, "README.md", USER_README.encode())
    store.add(pool, note=f"first\n{END_MARKER}\n<script>")
    store.push(url)
    store.retire(["beta"], note="too easy")
    store.pin("train_v1")
    edited_readme = f"{dataset.read_text('README.md')}\nWritten during the push.\n".encode()
    run_before_commit(service, lambda: service.commit_file(url, "README.md", edited_readme))
    store.push(url)
    text = dataset.read_text("README.md")
    assert text.startswith(USER_README.partition("---\n# Our")[0])
    assert f"# Our pool\n\nAbove.\n\n{BEGIN_MARKER}" in text
    assert text.endswith(f"{END_MARKER}\n\nWritten during the push.\n")
    assert (text.count(BEGIN_MARKER), text.count(END_MARKER), text.count("<script>")) == (1, 1, 0)
    _, generated_config = parse_front_matter(text)["configs"]
    assert generated_config["data_files"] == [{"split": "train", "path": "MANIFEST.jsonl"}]
    assert "| 2 | 2 unbuilt | 2 unproven | 2 ungated |  | 0 | 1 |" in text
    assert "| train_v1 |" in text and f"--from {url}" in text
    assert f"| retire |  |  | 1 |  |  | {store.log()[0].revision[:12]} | too easy |" in text


@pytest.mark.parametrize(
    ("readme", "reason"),
    [
        (b"caf\xe9", "not UTF-8"),
        (b"---\nconfigs: 3\n---\n", "invalid front matter"),
        (b"---\na: [\n---\n", "invalid front matter"),
        (b"---\nlicense: unheard-of\n---\n", "must be one of the known"),
        (b"x" * (9 << 20), "larger than 8 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_card_prevents_head_commit(service, hub, readme, reason):
    service.commit_file(hub.url, "README.md", readme)
    hub.card = DatasetCard([], lambda readme: update_readme("pool", "ours", readme))
    with pytest.raises(ForgestoreError, match=reason):
        hub.create_file(HEAD_NAME, b"head")
    assert service.get_dataset(hub.url).files["README.md"].data == readme
    assert hub.list_sizes("heads") == {}


@given(
    front_matter=st.sampled_from(
        [
            "",
            "---\n---\n",
            "---\n{}\n---\n",
            "---\n# note\n---\n",
            "---\nconfigs:\n---\n",
            USER_README,
        ]
    ),
    lines=st.lists(st.sampled_from(["", "prose", "## é", "| a |", "```", f"see {END_MARKER}"])),
    unpaired_marker=st.sampled_from(["", BEGIN_MARKER, END_MARKER]),
    newline=st.sampled_from(["\n", "\r\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_readme_update_replaces_only_generated_section(
    front_matter, lines, unpaired_marker, newline, bom
):
    user_text = "\n".join(["Start", unpaired_marker, *lines]).replace("\n", newline)
    first_readme = update_readme(
        "pool", "old part", (bom + front_matter.replace("\n", newline) + user_text).encode()
    )
    second_readme = update_readme("pool", "new part", first_readme)
    assert second_readme == first_readme.replace(b"old part", b"new part")
    assert user_text in second_readme.decode() and ("# note" in front_matter) == (
        b"# note" in second_readme
    )
    assert "MANIFEST.jsonl" in repr(parse_front_matter(second_readme.decode())["configs"])


@given(st.lists(st.sampled_from([*"a_*`|\\<>[]()&#;~!\n ", "&amp;", END_MARKER, "http://x.y"])))
def test_arbitrary_text_renders_as_one_literal_table_cell(text_fragments):
    value = "".join(text_fragments)[:200]
    table = markdown.format_table([value], {"Note": str, "Next": lambda _: "next"})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table)
    *_, cell, next_cell = (token.children for token in tokens if token.type == "inline")
    assert {child.type for child in cell} <= {"text"} and next_cell[0].content == "next"
    assert "".join(child.content for child in cell) == value.replace("\n", " ").strip()


def test_table_size_is_bounded():
    table = markdown.format_table(["x" * 10_000] * 5000, {"Note": str})
    assert len(table) < 25_000 and table.endswith("the newest 100 of 5000.")
