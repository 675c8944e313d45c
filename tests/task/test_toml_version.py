"""Test the detection of TOML 1.1 syntax."""

import sys
import tomllib

import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st

from forgestore import ForgestoreError
from forgestore.task.toml_version import require_toml_1_0
from tests.helpers.common import make_task

TOML_1_0_VALUES = [
    "{}",
    "{ a = 1, b = { c = [\n  1, # }\n  2,\n] } }",
    "{ a = '''\n,}''' }",
    '{ a = """\n""\\\n  12:30 """" }',
    "[{ a = 1 },\n{ b = 2 },\n]",
    r"'\e \x41 {'",
    r'"\\e \\x \" 12:30 ,}"',
    "07:32:00.5",
    "1979-05-27T07:32:00-07:00",
    "1979-05-27 07:32:00Z # 12:30 { \\e",
]
TOML_1_1_VALUES = {
    "{ a = 1, }": "a trailing comma in an inline table",
    "{\n  a = 1 }": "a line break in an inline table",
    "[{ a = [], # comment\n b = 2 }]": "a line break in an inline table",
    r'"\e"': r"the escape \e",
    r'"""\\\x41"""': r"the escape \x",
    "07:32": "a time without seconds",
    "1979-05-27T07:32-07:00": "a time without seconds",
}


def build_document(toml_values):
    return "[table]\n" + "".join(
        f"key{index} = {value}\n" for index, value in enumerate(toml_values)
    )


def is_accepted(check, text):
    try:
        check(text)
    except ValueError:
        return False
    return True


@given(st.lists(st.sampled_from([*TOML_1_0_VALUES * 3, *TOML_1_1_VALUES]), max_size=6))
def test_only_toml_1_0_is_accepted(toml_values):
    text = build_document(toml_values)
    tomli.loads(text)
    expected = TOML_1_1_VALUES.keys().isdisjoint(toml_values)
    assert is_accepted(require_toml_1_0, text) == expected
    if sys.version_info < (3, 15):
        assert is_accepted(tomllib.loads, text) == expected


@pytest.mark.parametrize(("value", "construct"), TOML_1_1_VALUES.items())
def test_add_names_the_construct_and_its_line(store, tmp_path, value, construct):
    package = make_task(tmp_path / "task", metadata=f"key = {value}")
    with pytest.raises(ForgestoreError) as exc_info:
        store.add(package)
    assert f"has {construct} at line 4" in str(exc_info.value)
