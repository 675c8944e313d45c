"""Run both arms of a gate repeatedly, and derive a verdict from their rewards."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forgestore.errors import AbsentError, DamageError, ForgestoreError
from forgestore.operations.gate.reward import Reward
from forgestore.operations.gate.trial import Trial
from forgestore.results.verdicts import GateVerdict, find_gate_failure
from forgestore.task import compose
from forgestore.task.image_slots import has_separate_verifier
from forgestore.task.tree import TaskTree

_USE_HARBOR_HINT = "so Harbor's `oracle` and `nop` jobs serve as its gate"


class GateOutcome(NamedTuple):
    verdict: GateVerdict
    reason: str | None
    empty: list[float]
    oracle: list[float]


def find_unsupported_reason(tree: TaskTree, config: Mapping[str, Any]) -> str | None:
    """Return the reason why only Harbor can run a task, or None if the gate supports it."""
    if config.get("steps"):
        return f"it has several steps, {_USE_HARBOR_HINT}"
    directories = [b"environment"]
    if has_separate_verifier(tree, config):
        directories.append(b"tests")
    compose_paths = (directory + b"/" + compose.COMPOSE_FILENAME for directory in directories)
    if not all(compose.is_image_only(tree, path) for path in compose_paths):
        return f"it has a compose file, {_USE_HARBOR_HINT}"
    return None


def run_arms(trial: Trial, repeat_count: int) -> GateOutcome:
    has_solution = trial.tree.find_file(b"solution/solve.sh") is not None
    success_verdict: GateVerdict = "pass" if has_solution else "no-solution"
    rewards: dict[str, list[Reward]] = {"empty": [], "oracle": []}

    def build_outcome(error: str | None = None) -> GateOutcome:
        empty_rewards = [reward.value for reward in rewards["empty"]]
        oracle_rewards = [reward.value for reward in rewards["oracle"]]
        default_verdict: GateVerdict = "error" if error else success_verdict
        solution_errors = (
            reward.solution_error for reward in rewards["oracle"] if not reward.is_passing
        )
        notes = (reward.note for arm_rewards in rewards.values() for reward in arm_rewards)
        reason = next(filter(None, (error, *solution_errors, *notes)), None)
        verdict = find_gate_failure(empty_rewards, oracle_rewards) or default_verdict
        return GateOutcome(verdict, reason, empty_rewards, oracle_rewards)

    for run_index in range(repeat_count):
        for arm in ["empty", "oracle"] if has_solution else ["empty"]:
            trial.log.append(f"=== the {arm} arm, run {run_index + 1}\n".encode())
            try:
                rewards[arm].append(trial.run_arm(run_solution=arm == "oracle"))
            except AbsentError, DamageError:
                raise
            except (ValueError, ForgestoreError) as error:
                return build_outcome(f"in the {arm} arm, {error}")
    return build_outcome()
