"""Copy objects between packs for push, pull and gc, verifying the hash of each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from forgestore.base.concurrency import process_pool
from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.errors import DamageError, Problem
from forgestore.storage.backend import DEFAULT_PACK_BYTES, StorageBackend
from forgestore.storage.content.frame import ObjectKey, StoredObject, compute_key
from forgestore.storage.content.index import get_pack_path
from forgestore.storage.content.index_format import FrameInfo
from forgestore.storage.content.packer import EncodedPack, Packer
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.recipe import Recipe

_MAX_GAP_BYTES = 32 << 10  # reading across a smaller gap is cheaper than another request
_MAX_READ_BYTES = 8 << 20
_MAX_IN_FLIGHT_BYTES = 48 << 20

type FrameRequest = tuple[FrameInfo, dict[int, ObjectKey]]
"""A frame, and the keys to read from it, by slot."""


@dataclass
class CopyResult:
    """The sizes of the packs that a copy wrote, and the problem for each key that failed."""

    pack_sizes: dict[str, int]
    failures: dict[ObjectKey, Problem]


def copy_objects(
    source: ContentReader,
    keys: Iterable[ObjectKey],
    target: StorageBackend | None,
    report_progress: Callable[[int, int], None],
    *,
    allow_recipes: bool = True,
) -> CopyResult:
    """Copy `keys` from `source` to `target`. If `target` is None, only compute the pack sizes.

    Each pack is written when it is full, so an interrupted copy can resume. A recipe cannot be
    verified from its key, so pass `allow_recipes=False` for an untrusted source.
    """
    plan = _plan_reads(source, keys)
    pack_size = target.pack_size if target else DEFAULT_PACK_BYTES
    job = _CopyJob(source, target, allow_recipes, pack_size)
    concurrency = max(source.backend.concurrency, target.concurrency if target else 1)
    combined_result = CopyResult({}, {})
    if concurrency > 1:  # network clients are not fork-safe
        results = _copy_in_threads(job, plan, concurrency, report_progress)
    else:
        frame_costs = [4 * frame.length for frame, _ in plan]
        results = process_pool.map_batches(job, plan, frame_costs, report_progress)
    for result in results:
        combined_result.pack_sizes |= result.pack_sizes
        combined_result.failures |= result.failures
    return combined_result


def _copy_in_threads(
    job: _CopyJob,
    plan: Sequence[FrameRequest],
    thread_count: int,
    report_progress: Callable[[int, int], None],
) -> Iterator[CopyResult]:
    """Run `job` in threads, in batches of about one pack each."""
    batches: list[list[FrameRequest]] = []
    batch_bytes = job.pack_size
    for frame, slots in plan:
        if batch_bytes >= job.pack_size:
            batches.append([])
            batch_bytes = 0
        batches[-1].append((frame, slots))
        batch_bytes += frame.length * len(slots) // frame.object_count
    sized_batches = [(batch, job.pack_size) for batch in batches]
    max_bytes = max(_MAX_IN_FLIGHT_BYTES, 2 * job.pack_size)
    results = map_in_threads(job, sized_batches, thread_count, max_bytes)
    for completed_count, (_, result) in enumerate(results, 1):
        report_progress(completed_count, len(batches))
        yield result


def find_corrupt_keys(
    source: ContentReader,
    keys: Iterable[ObjectKey],
    reference: ContentReader,
    report_progress: Callable[[int, int], None],
) -> set[ObjectKey]:
    """Return the `keys` that are corrupt in `source`, or have another recipe in `reference`."""
    plan = _plan_reads(source, keys)
    failures = dict[ObjectKey, Problem]()
    mismatched_keys = set[ObjectKey]()
    frames = _read_verified_frames(source, plan, failures, allow_recipes=True)
    for completed_count, (_, _, objects) in enumerate(frames, 1):
        for key, stored_object in objects.items():
            recipe = stored_object if isinstance(stored_object, Recipe) else None
            if recipe and recipe != reference.read_recipe(recipe.digest):
                mismatched_keys.add(key)
        report_progress(completed_count, len(plan))
    return mismatched_keys.union(failures)


def read_objects(
    source: ContentReader, keys: Iterable[ObjectKey], failures: dict[ObjectKey, Problem]
) -> Iterator[StoredObject]:
    """Yield the objects for `keys`, batching reads. Record corrupt objects in `failures`."""
    plan = _plan_reads(source, keys)
    for _, _, objects in _read_verified_frames(source, plan, failures, allow_recipes=True):
        yield from objects.values()


@dataclass
class _CopyJob:
    source: ContentReader
    target: StorageBackend | None
    allow_recipes: bool
    pack_size: int

    def __call__(self, plan: Sequence[FrameRequest]) -> CopyResult:
        result = CopyResult({}, {})

        def write_pack(pack: EncodedPack) -> None:
            if self.target:
                pack.write_to(self.target)
            result.pack_sizes[pack.name] = pack.size

        packer = Packer(write_pack, self.pack_size)
        frames = _read_verified_frames(self.source, plan, result.failures, self.allow_recipes)
        for frame, compressed_frame, objects in frames:
            if len(objects) == frame.object_count:
                packer.add_frame(compressed_frame, list(objects), is_metadata=frame.is_metadata)
            else:  # repack, to exclude the frame's other objects
                for key, stored_object in objects.items():
                    copied_object = (
                        bytes(stored_object)
                        if isinstance(stored_object, memoryview)
                        else stored_object
                    )
                    packer.add_object(key, copied_object, is_metadata=frame.is_metadata)
                packer.mark_boundary()
        packer.close()
        return result


def _plan_reads(source: ContentReader, keys: Iterable[ObjectKey]) -> list[FrameRequest]:
    keys_by_frame: dict[FrameInfo, dict[int, ObjectKey]] = {}
    find_location = source.index.find_location
    for key in keys:
        location = find_location(key)
        if location is None:
            raise source.make_missing_error(key)
        keys_by_frame.setdefault(location[0], {})[location[1]] = key
    return sorted(keys_by_frame.items())


def _read_verified_frames(
    source: ContentReader,
    plan: Sequence[FrameRequest],
    failures: dict[ObjectKey, Problem],
    allow_recipes: bool,
) -> Iterator[tuple[FrameInfo, bytes, dict[ObjectKey, StoredObject]]]:
    """Yield each valid frame with its requested objects, in slot order."""
    for (frame, slots), compressed_frame in _read_frames(source.backend, plan):
        try:
            objects, _ = source.decode_frame(frame, compressed_frame)
            for slot, key in slots.items():
                stored_object = objects[slot]
                is_untrusted_recipe = not allow_recipes and isinstance(stored_object, Recipe)
                if is_untrusted_recipe or compute_key(stored_object) != key:
                    raise source.make_mismatch_error(key)
        except DamageError as error:
            failures |= dict.fromkeys(slots.values(), error.problems[0])
        else:
            yield frame, compressed_frame, {slots[slot]: objects[slot] for slot in sorted(slots)}


def _read_frames(
    backend: StorageBackend, plan: Sequence[FrameRequest]
) -> Iterator[tuple[FrameRequest, bytes]]:
    """Read frames, with one request for each batch of nearby frames."""
    batches: list[list[FrameRequest]] = []
    for request in plan:
        if batches and _can_extend_batch(batches[-1][0][0], batches[-1][-1][0], request[0]):
            batches[-1].append(request)
        else:
            batches.append([request])

    def read_batch(batch: list[FrameRequest]) -> bytes:
        first_frame, _ = batch[0]
        path = get_pack_path(first_frame.pack)
        return backend.read_range(path, first_frame.offset, _compute_batch_length(batch))

    sized_batches = [(batch, _compute_batch_length(batch)) for batch in batches]
    for batch, data in map_in_threads(read_batch, sized_batches, backend.concurrency):
        for request in batch:
            start = request[0].offset - batch[0][0].offset
            yield request, data[start : start + request[0].length]


def _compute_batch_length(batch: Sequence[FrameRequest]) -> int:
    return batch[-1][0].offset + batch[-1][0].length - batch[0][0].offset


def _can_extend_batch(first_frame: FrameInfo, last_frame: FrameInfo, frame: FrameInfo) -> bool:
    is_within_max_gap = frame.offset - last_frame.offset - last_frame.length <= _MAX_GAP_BYTES
    has_capacity = frame.offset - first_frame.offset < _MAX_READ_BYTES
    return frame.pack == first_frame.pack and is_within_max_gap and has_capacity
