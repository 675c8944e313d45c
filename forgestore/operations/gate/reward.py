"""Parse the reward that a verifier wrote."""

import json
from typing import Any, NamedTuple

from forgestore.results.parsers import json_values
from forgestore.results.verdicts import is_passing_reward

NESTED_REWARD_NOTE = (
    "reward.json has non-numeric values, as swe-task-forge writes, which Harbor rejects"
)


class Reward(NamedTuple):
    """The reward of one run. `solution_error` describes how solve.sh failed, if it did."""

    value: float
    note: str | None = None
    solution_error: str | None = None

    @property
    def is_passing(self) -> bool:
        return is_passing_reward(self.value)


def parse_reward(json_data: bytes | None, text_data: bytes | None) -> Reward:
    """Parse reward.json, or else reward.txt, and raise ValueError if it is invalid.

    This accepts the formats that Harbor accepts, and also swe-task-forge's nested form.
    """
    if json_data is None and text_data is None:
        raise ValueError("the verifier wrote no reward")
    document: Any
    try:
        if json_data is None:
            document = {"reward": float((text_data or b"").decode())}
        else:
            document = json.loads(json_data.decode(), parse_int=float)
    except ValueError, RecursionError:
        reason = "reward.txt is not a number" if json_data is None else "reward.json is not JSON"
        raise ValueError(f"{reason} in plain UTF-8") from None
    if not (isinstance(document, dict) and document):
        raise ValueError('reward.json must be an object such as {"reward": 1}')
    reward_value = json_values.parse_reward(document)
    is_flat = all(isinstance(field_value, int | float) for field_value in document.values())
    if is_flat:
        is_valid = None not in map(json_values.parse_number, document.values())
    else:
        is_valid = isinstance(document.get("reward"), int | float | dict)
    if reward_value is None or not is_valid:
        raise ValueError("the reward is not a finite number")
    return Reward(reward_value, None if is_flat else NESTED_REWARD_NOTE)
