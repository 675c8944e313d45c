"""Tests that freezing sets a few keys, and preserves all other values and comments."""

import re
import tempfile
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, SequenceNode

from forgestore import Store
from tests.helpers.common import make_task
from tests.operations.ingest.support import COMPOSE_PATH, format_frozen_name, store_image

DOTTED_OR_INLINE_TABLES = [
    "environment = {}",
    "environment = { cpus = 2, env = { A = 'b' } } # c1",
    'environment = {docker_image = "old:1",cpus=0x10}',
    "environment.cpus = 2 # c1",
    "environment.cpus = 2\nother = 1\nenvironment.env.A = 'b'",
    "\"environment\".'docker_image' = 'old:1' # c1",
]
ENVIRONMENT_TABLES = [
    "[environment]",
    "[ environment ] # c1\n  cpus = 1_0\n# c2",
    "[environment]\ndocker_image = '''old:1''' # c1\nenv.B = 'c'",
]
SUBTABLES = [
    "[environment.healthcheck]\ncommand = 'x' # c3",
    "[[environment.mcp_servers]]\nname = 'm'",
]
UNRELATED_TABLES = [
    '[metadata] # c4\ntext = """\n[environment]\ndocker_image = "no"\n"""\nday = 2024-01-02',
    "# c5\n[agent]\ntimeout_sec = 1e3\nlist = [\n  1, # c6\n]",
    "[metadata.environment]\ndocker_image = 'é'",
]

COMPOSE_FILES = {
    "comments": "# c1\nservices: # c2\n  main:\n    # c3\n    image: old # c4\n    tty: no # c5\n",
    "after build": "services:\n  main:\n    build:\n      context: .\n    # c1\n    tty: no\n",
    "before the document": "# c1\n---\nservices:\n  main:\n    build: .\n",
    "flow": "services: {main: {build: {context: .}, ports: ['80:80', 22:22]}}",
    "merge": "x-a: &a\n  build: .\n  tty: true\nservices:\n  main:\n    <<: *a\n    init: true\n",
    "merge and comment": "x-a: &a {build: .}\nservices:\n  main:\n    <<: *a\n    tty: true # c1\n",
    "two merges": "x-a: &a {image: a}\nx-b: &b {tty: no}\nservices:\n  main:\n    <<: [*a, *b]\n",
    "alias": "x-a: &a {image: old, tty: yes}\nservices:\n  main: *a\n",
    "anchor": "services:\n  main: &a\n    image: old\n  db:\n    <<: *a\n    tty: true\n",
    "anchored image": "services:\n  main:\n    image: &i old\n  db:\n    image: *i\n",
    "anchored build": "services:\n  main:\n    build: &b {context: .}\n  db:\n    build: *b\n",
    "anchored services": "x-all: &s\n  main: {image: old}\nservices: *s\n",
    "tags": "services:\n  main:\n    image: old\n    ports: !reset []\n    user: !reset null\n"
    "    dns: !override [a]\n",
    "reset build": "services:\n  main:\n    image: old\n    build: !reset null\n",
    "blocks": "services:\n  main:\n    image: old\n    command: |\n      a\n       b\n"
    "    entrypoint: >-\n      c\n      d\n    volumes:\n    - ${A:-b}:/é\n",
}
SCALARS = ["yes", "off", "0755", "0o17", "0x1F", "22:22", "1_000", "1.10", "1e3", ".5"]
SCALARS += ["2024-01-02", "2024-01-02T03:04:05Z", "'1'", "="]
for scalar in SCALARS:
    COMPOSE_FILES[scalar] = (
        f"services:\n  main:\n    build: .\n    environment:\n      A: {scalar}\n"
    )


@st.composite
def generate_toml_file(draw):
    environment = draw(st.sampled_from(["", *DOTTED_OR_INLINE_TABLES, *ENVIRONMENT_TABLES]))
    top_level_lines = ["version = '1.0' # c0"]
    tables = draw(st.lists(st.sampled_from(UNRELATED_TABLES), unique=True))
    (top_level_lines if environment in DOTTED_OR_INLINE_TABLES else tables).append(environment)
    if "{" not in environment:
        tables += draw(st.lists(st.sampled_from(SUBTABLES), unique=True))
    text = "\n".join(draw(st.permutations(top_level_lines)) + draw(st.permutations(tables)))
    text = draw(st.sampled_from(["", "\ufeff"])) + text + draw(st.sampled_from(["", "\n"]))
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def find_comments(text):
    return sorted(re.findall(r"# c\d", text))


def freeze_and_read(store, image, path, text):
    with tempfile.TemporaryDirectory(dir=store.path.parent) as directory:
        store.add(make_task(Path(directory, "t"), {path: text}), image=image)
    return store.cat("t", path).decode()


@pytest.fixture(scope="module")
def store_and_image(tmp_path_factory):
    store = Store.init(tmp_path_factory.mktemp("edits") / "store")
    return store, store_image(store, "app")


@given(generate_toml_file())
def test_freezing_preserves_task_toml_values_and_comments(store_and_image, text):
    edited_text = freeze_and_read(*store_and_image, "task.toml", text)
    expected = tomllib.loads(text.removeprefix("\ufeff"))
    expected.setdefault("environment", {})["docker_image"] = format_frozen_name(store_and_image[1])
    assert tomllib.loads(edited_text.removeprefix("\ufeff")) == expected
    assert find_comments(edited_text) == find_comments(text)


def to_builtin_types(node):
    """Convert a YAML node to dicts, lists and strings, applying merge keys."""
    tag = node.tag if node.tag.startswith("!") else ""
    if isinstance(node, SequenceNode):
        return [tag, *map(to_builtin_types, node.value)]
    if not isinstance(node, MappingNode):
        return tag + node.value
    mapping = {key.value: to_builtin_types(value) for key, value in node.value}
    merge_value = mapping.pop("<<", {})
    for merged_mapping in merge_value[1:] if isinstance(merge_value, list) else [merge_value]:
        mapping = merged_mapping | mapping
    return mapping


@pytest.mark.parametrize("name", COMPOSE_FILES)
def test_freezing_preserves_compose_values_and_comments(store_and_image, name):
    text = COMPOSE_FILES[name]
    edited_text = freeze_and_read(*store_and_image, COMPOSE_PATH, text)
    expected, actual = (
        to_builtin_types(YAML(typ="base", pure=True).compose(document))
        for document in (text, edited_text)
    )
    main_service = expected["services"]["main"]
    main_service.pop("build", None)
    main_service.update(image=format_frozen_name(store_and_image[1]), pull_policy="never")
    assert actual["services"] == expected["services"]
    # A comment is removed with the key that it follows, and one before `---` is outside the
    # document.
    dropped_comments = {
        "comments": "# c4",
        "after build": "# c1",
        "before the document": "# c1",
    }
    assert find_comments(edited_text) == [
        comment for comment in find_comments(text) if comment != dropped_comments.get(name)
    ]


@pytest.mark.parametrize(
    ("path", "text"),
    [("task.toml", "[environment]\ncpus = 1\n"), (COMPOSE_PATH, COMPOSE_FILES["comments"])],
)
def test_freezing_preserves_crlf_line_endings(store_and_image, path, text):
    edited_text = freeze_and_read(*store_and_image, path, text.replace("\n", "\r\n"))
    assert format_frozen_name(store_and_image[1]) in edited_text
    assert set(re.findall(r"\r*\n|\r", edited_text)) == {"\r\n"}


def test_freezing_leaves_compose_file_without_image_unchanged(store_and_image):
    text = "services:\n    main:   {tty: True}"
    assert freeze_and_read(*store_and_image, COMPOSE_PATH, text) == text
