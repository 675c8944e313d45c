"""Property tests of commit messages and the Merkle tree."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import DamageError
from forgestore.storage.history import message
from forgestore.storage.history.merkle import MerkleNode, MerkleTrees, is_file
from forgestore.storage.history.objects import HistoryObjectStore

texts = st.text() | st.text(st.sampled_from('\n\r\t "-:\\#a\0\udcff\x85'))
paths = st.builds(
    "{}/{:02}/{:02}.jsonl".format,
    st.sampled_from(["tasks", "retired"]),
    st.integers(0, 2),
    st.integers(0, 2),
)
edits = st.lists(st.dictionaries(paths, st.binary(max_size=3), max_size=5), max_size=5)


@given(texts, st.lists(texts), st.dictionaries(st.sampled_from(["Note", "Campaign"]), texts))
def test_message_round_trips_body_and_trailers(subject, lines, trailers):
    body = "\n".join(map(message.quote_value, lines))
    parsed_message = message.parse_message(message.format_message(f"add {subject}", body, trailers))
    assert parsed_message == (body, trailers | {"Format": "1"})


@given(texts)
def test_quoted_text_is_one_printable_line_and_round_trips(text):
    quoted_text = message.quote_value(text)
    assert quoted_text.isprintable()
    assert message.unquote_value(quoted_text) == text


def apply_edits(trees, steps):
    root = None
    files = {}
    for step in steps:
        root = trees.update_files(root, step)
        files = files | step
    return root, {path: data for path, data in files.items() if data}


@given(steps=edits)
def test_root_depends_on_files_and_not_on_edit_order(tmp_path, steps):
    objects = HistoryObjectStore(tmp_path)
    root, files = apply_edits(MerkleTrees(objects), steps)
    assert root == MerkleTrees(HistoryObjectStore(tmp_path)).update_files(None, files)
    reader = MerkleTrees(objects)
    assert {path: reader.read_file(reader.find_node(root, path)) for path in files} == files


@given(old_edits=edits, new_edits=edits)
def test_changes_are_exactly_the_differing_files(tmp_path, old_edits, new_edits):
    trees = MerkleTrees(HistoryObjectStore(tmp_path))
    old_root, old_files = apply_edits(trees, old_edits)
    new_root, new_files = apply_edits(trees, new_edits)
    changed_paths = {
        change.path for change in trees.iter_changes(old_root, new_root) if is_file(change.path)
    }
    assert changed_paths == {
        path for path in old_files | new_files if old_files.get(path) != new_files.get(path)
    }
    assert (old_root == new_root) == (old_files == new_files)


def test_valid_git_tree_with_wrong_digest_raises_damage_error(tmp_path):
    trees = MerkleTrees(HistoryObjectStore(tmp_path))
    first_root, second_root = (
        trees.update_files(None, {"tasks/00/00.jsonl": data}) for data in (b"1", b"2")
    )
    with pytest.raises(DamageError):
        trees.get_children(MerkleNode(first_root.id, second_root.digest))
