"""Tests of `--where` conditions."""

import pytest

from forgestore import ForgestoreError, Store, UsageError
from tests.helpers.common import make_task

METADATA = {
    "a": 'level = "easy"\nn = 9\nrate = 0.5\nok = true\ntags = ["py", "io"]\nday = 2024-01-31\n'
    f'story = "{"long " * 60}needle"\nurl = "x?q=1"\n"a.b" = 1\n[metadata.repo]\nstars = 0',
    "b": 'level = "hard"\nn = 10\nrate = 1.0\nok = false\ntags = ["go"]\nday = 2025-06-01\n'
    f'story = "short"\nmany = {[f"test_{index}" for index in range(50)]}',
    "c": "",
}


@pytest.fixture(scope="module")
def populated_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("where")
    store = Store.init(directory / "store")
    task_a, task_b, task_c = (
        make_task(directory / name, metadata=text) for name, text in METADATA.items()
    )
    store.add(task_a, campaign="spring", labels={"split": "train", "rank": "9"})
    store.add(task_b, pipeline="p2", labels={"split": "test", "rank": "10"})
    store.add(task_c)
    return store


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("task_id=a", "a"),
        ("task_id!=a", "bc"),
        ("task_id~[ac]", "ac"),
        ("task_id>a", "bc"),
        ("state=unbuilt", "abc"),
        ("files>=5", "abc"),
        ("files>5", ""),
        ("campaign=spring", "a"),
        ("pipeline!=p2", "ac"),
        ("split=train", "a"),
        ("labels.split=test", "b"),
        ("split~t*", "ab"),
        ("rank<10", "a"),
        ("metadata.level=easy", "a"),
        ("metadata.level==easy", "a"),
        ("metadata.level = easy", "a"),
        ("metadata.level=EASY", ""),
        ("metadata.level!=easy", "bc"),
        ("metadata.level~as", ""),
        ("metadata.n<10", "a"),
        ("metadata.n<=10", "ab"),
        ("metadata.n>9", "b"),
        ("metadata.n>=9", "ab"),
        ("metadata.n=10.0", "b"),
        ("metadata.rate=1", "b"),
        ("metadata.rate<0.75", "a"),
        ("metadata.ok=true", "a"),
        ("metadata.ok=False", "b"),
        ("metadata.tags=io", "a"),
        ("metadata.tags!=io", "bc"),
        ("metadata.tags~g*", "b"),
        ("metadata.day=2024-01-31", "a"),
        ("metadata.day>=2025-01-01", "b"),
        ("metadata.url=x?q=1", "a"),
        ("metadata.a.b=1", "a"),
        ("metadata.repo.stars=0", "a"),
        ("metadata.story~*needle", "a"),
        ("metadata.story=short", "b"),
        ("metadata.many=test_49", "b"),
        (["metadata.n>1", "split!=train"], "b"),
        (["task_id=c", "metadata.level=easy"], ""),
    ],
    ids=str,
)
def test_condition_selects_expected_tasks(populated_store, where, expected):
    assert "".join(task.task_id for task in populated_store.ls(where=where)) == expected


@pytest.mark.parametrize(
    ("where", "suggestion"),
    [
        ("level=easy", "metadata.level"),
        ("splt!=x", "split"),
        ("metadata.stori~*", "metadata.story"),
    ],
)
def test_unknown_key_error_suggests_closest_key(populated_store, where, suggestion):
    with pytest.raises(ForgestoreError, match=f"no task has the key .*did you mean {suggestion}"):
        populated_store.ls(where=where)


@pytest.mark.parametrize(
    "where", ["", "split", "=x", "split!x", "size>1kB", "metadata.rate<0,7", "metadata.n=>9"]
)
def test_malformed_condition_raises_usage_error(populated_store, where):
    with pytest.raises(UsageError):
        populated_store.ls(where=where)


def test_comparing_dates_with_year_does_not_silently_match_nothing(populated_store):
    try:
        tasks = populated_store.ls(where="metadata.day>=2025")
    except UsageError as error:
        assert "metadata.day" in error.message
    else:
        assert [task.task_id for task in tasks] == ["b"]
