"""Refuses to compare newly transcoded media with stored media to which dsio 0.1 gave other bytes.

`--dedupe` and `--holdout-by` hash the transcoded bytes. With other bytes, duplicates and deleted rows would come back,
and a file would land in another split than its copy.
"""

from collections.abc import Iterable

from dsio.errors import OptionError
from dsio.media.transcode.settings import BICUBIC, LANCZOS, TURNED_DOWN, UNLIKE_FIRST_RELEASE
from dsio.ops.convert.job import Job
from dsio.ops.convert.unit_results import UnitResult
from dsio.ops.convert.write_scope import WriteScope
from dsio.schema import schema, types
from dsio.schema.types import Audio, File, Image, Video
from dsio.table.records import IngestRecord
from dsio.values import hashing

_WITHOUT = {"--dedupe": "--dedupe ''", "--holdout-by": "--no-recipe and without --holdout-by"}
# Each has the topic of the transcoder's warning, the kind of media, and what dsio 0.1 did.
_DIFFERENCES: list[tuple[str, type[File], str]] = [
    (TURNED_DOWN, Audio, "clipped loud audio, which is now turned down"),
    (UNLIKE_FIRST_RELEASE.format("Audio"), Audio, "kept less of surround sound and of samples with over 16 bits"),
    (UNLIKE_FIRST_RELEASE.format("Image"), Image, "kept less of animations, deep gray and JPEGs with a preview"),
]


class ComparableMedia:
    """Checks one append or rerun that has units to convert. `jpeg_filter` is the dataset's."""

    def __init__(self, job: Job, scope: WriteScope, jpeg_filter: str) -> None:
        self._job, self._scope, self._jpeg_filter = job, scope, jpeg_filter

    def check_plan(self) -> None:
        """Raise if every video or every shrunk JPEG would get other bytes than the stored ones have."""
        self._refuse_if_compared(Video, "resized videos in another way")
        if self._jpeg_filter == LANCZOS and "max_side" in self._job.recipe.get("image", ""):
            self._refuse_if_compared(Image, "shrank JPEGs with another filter")

    def check_results(self, results: Iterable[UnitResult]) -> None:
        """Raise if one of the few sounds and pictures that get other bytes than in dsio 0.1 was transcoded."""
        topics = {topic for result in results for topic in result.warnings} if self._job.transcodes else set()
        for topic, kind, difference in _DIFFERENCES:
            if topic in topics:
                self._refuse_if_compared(kind, difference)

    def _may_be_from_first_release(self, ingest: IngestRecord, option: str) -> bool:
        """Return whether dsio 0.1 may have transcoded the ingest's media, as `option` does now."""
        if self._jpeg_filter != BICUBIC:  # A later release began the dataset. An edit by 0.1 drops the recipes too.
            return ingest.recipe is None and not ingest.is_edited
        # A copy keeps the old files. So does a rerun, unless its rows are compared, which converts them all again.
        recipe = ingest.recipe or {}
        return not (option in recipe and ("dedupe" in recipe or "holdout_by" in recipe))

    def _refuse_if_compared(self, kind: type[File], difference: str) -> None:
        arrangement, earlier = self._job.pipeline.arrangement, self._scope.earlier
        dataset = earlier.dataset.snapshot if earlier else self._scope.kept
        if dataset is None or kind not in self._job.transcodes or self._scope.operation not in ("append", "rerun"):
            return
        stored = schema.loads(dataset.version.metadata.features)
        for flag, column in (("--holdout-by", arrangement.holdout_by), ("--dedupe", arrangement.dedupe)):
            if not (column and types.contains(hashing.type_at(stored, column), kind)):
                continue
            ingests = list(dataset.ingests())
            if earlier and flag == "--dedupe":  # A rerun replaces its own rows, but must not move them between splits.
                del ingests[earlier.position]
            if any(self._may_be_from_first_release(ingest, kind.__name__.lower()) for ingest in ingests):
                raise OptionError(
                    f"dsio 0.1 stored files in {column!r}, and that release {difference}. The same file now gets "
                    f"other bytes, so {flag} would not recognise it. Convert all the sources that should stay with "
                    f"--overwrite, or append with {_WITHOUT[flag]}"
                )
