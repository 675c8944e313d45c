"""Tests that rewards are parsed as Harbor parses them, or else in swe-task-forge's format."""

import pytest

from forgestore.operations.gate.reward import NESTED_REWARD_NOTE, parse_reward


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [("1", 1), (" 1.0\r\n", 1), ("0\n\n", 0), ("5e-1", 0.5), ("1\N{NO-BREAK SPACE}", 1)],
)
def test_text_reward_is_parsed(text, expected_value):
    assert parse_reward(None, text.encode())[:2] == (expected_value, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'{"reward": 1, "style": 0}', (1, None)),
        (b'{"a": 1, "b": 0.5}', (0.5, None)),
        (b'{"reward": true}', (1, None)),
        (b'{"reward": 1, "pass": true, "detail": "3 passed"}', (1, NESTED_REWARD_NOTE)),
        (b'{"reward": {"reward": 0, "pass": false, "detail": {}}}', (0, NESTED_REWARD_NOTE)),
    ],
)
def test_json_reward_takes_precedence_over_text(text, expected):
    assert parse_reward(text, b"0.25")[:2] == expected


@pytest.mark.parametrize(
    "text", [None, b"", b"1\n1", b"0,5", b"nan", b"inf", b"pass", b"\xef\xbb\xbf1", b"\xff"]
)
def test_invalid_text_reward_is_rejected(text):
    with pytest.raises(ValueError, match="reward"):
        parse_reward(None, text)


@pytest.mark.parametrize(
    "text",
    [
        *(b"", b"1", b"[1]", b"{}", b'{"reward": "1"}', b'{"reward": null}', b'{"a": {"b": 1}}'),
        b'{"reward": 1, "other": NaN}',
        b'\xef\xbb\xbf{"reward": 1}',
        '{"reward": 1}'.encode("utf-16"),
        pytest.param(b'{"reward": -1%s}' % (b"0" * 400), id="huge"),
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_invalid_json_reward_is_rejected_despite_valid_text(text):
    with pytest.raises(ValueError, match="reward"):
        parse_reward(text, b"1")
