"""The pattern hits from a scan of an agent's view."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from forgestore.leaks.audit.archives import GIT_OBJECT_PREFIX


class Hit(NamedTuple):
    """The patterns found in one file or git object, or the `error` from opening it.

    `inner_path` is the location inside nested archives and encodings. `is_hidden` is true if the
    agent cannot read the data, for example because a later layer deletes the file.
    """

    path: str
    inner_path: str
    layer: int | None
    pattern_ids: set[int]
    error: str | None
    compute_digest: Callable[[], bytes]
    is_hidden: bool = False
    object_id: bytes | None = None

    @property
    def is_in_git(self) -> bool:
        return GIT_OBJECT_PREFIX in self.inner_path


@dataclass
class HitIndex:
    """The hits of one scan. `hit_indexes_by_pattern` maps pattern ids to indexes in `hits`."""

    hits: list[Hit] = field(default_factory=list)
    hit_indexes_by_pattern: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    failures: list[Hit] = field(default_factory=list)

    def add(self, hit: Hit) -> None:
        if hit.error:
            self.failures.append(hit)
        for pattern_id in hit.pattern_ids:
            self.hit_indexes_by_pattern[pattern_id].append(len(self.hits))
        self.hits.append(hit)
