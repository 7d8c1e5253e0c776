"""What a write does to the dataset in its output, as a table."""

from dataclasses import dataclass, field

import pytest

from dsio.errors import DsioError
from dsio.ops.convert.dataset_facts import DamagedRecordsError
from dsio.ops.convert.decision import Command, decide
from dsio.sources.feed import Recognised
from dsio.storage.file_index import FileIndex
from dsio.table.records import Counts, IngestRecord, Input


def ingest(job="own", **more):
    return IngestRecord(job, ["source"], [], [], [], Counts(), **{"unit_bytes": 1} | more)


@dataclass
class Dataset:
    stored_ingests: list = field(default_factory=lambda: [ingest()])
    recipe: dict = field(default_factory=dict)
    edits: tuple = ()
    damaged: str = ""
    sole_job: str = ""
    name, number = "out", 3

    @property
    def ingests(self):
        if self.damaged == "records":
            raise DamagedRecordsError("a record is cut")
        return self.stored_ingests

    def check_records(self):
        assert self.ingests

    def damaged_shard(self):
        return "data-0.arrow" if self.damaged == "shard" else None


@dataclass
class Files:
    """The source has one file. Its `state` is that against the intake at `position`."""

    state: str = "new"
    position: int = 0
    lacking: str | None = None

    def compared_with(self, positions):
        is_known = self.state != "new" and self.position in positions
        return Recognised(**{self.state: FileIndex.of([("a", Input("a"))])} if is_known else {})

    def ingests_with(self, urls):
        return [self.position]

    def label(self, url):
        return url

    def lacking_from(self, position):
        return self.lacking


APPEND, OVERWRITE = {"mode": "append"}, {"mode": "overwrite"}
EDITED = Dataset([ingest(is_edited=True)], edits=["the delete of version 2"])
APPENDED = Dataset([ingest(), ingest()])
OTHER = Dataset([ingest("other")], {"image": "jpeg"})
HELD_OUT = Dataset(recipe={"holdout": {"test": 0.1, "validation": 0.2}})
CODE = Dataset([ingest(recipe={"dependencies": {"rules": "1"}})], {"map": "a:f"})
NEW_CODE = {"recipe": {"map": "f", "dependencies": {"rules": "2"}}}

TABLE = [
    (None, Files(), {}, "Create"),
    (None, Files(), APPEND, "Create"),
    (None, Files(), OVERWRITE, "Create"),
    (Dataset(), Files("changed"), {}, "Rerun 0"),
    (Dataset([ingest("other"), ingest()]), Files("same"), {}, "Rerun 1"),
    (OTHER, Files(), {}, "another job made .*--image was jpeg"),
    (Dataset([ingest("other", unit_bytes=0)]), Files(), {}, "before dsio 0.1.*--overwrite.*--append"),
    (Dataset(damaged="records", sole_job="own"), Files(), {}, "Rerun None"),
    (Dataset(damaged="records"), Files(), {}, "cut, and this job alone cannot"),
    (Dataset(damaged="records", sole_job="own"), Files(), APPEND, "cut, and an append cannot tell"),
    (EDITED, Files("same"), {}, "Append"),
    (EDITED, Files("changed"), {}, "cannot be replaced, because they were edited"),
    (Dataset([ingest(is_edited=True)], damaged="shard"), Files(), {}, "data-0.arrow is missing.*--discard-edits"),
    (APPENDED, Files("changed", 1), {}, "--if-changed replace"),
    (APPENDED, Files("changed", 1), {"if_changed": "replace"}, "Repair 1"),
    (APPENDED, Files("changed", 1), {"if_changed": "skip"}, "Rerun 0"),
    (APPENDED, Files("grown", 1), {}, "Append continuing 1"),
    (CODE, Files(), NEW_CODE, "code has changed .*rules"),
    (CODE, Files(), NEW_CODE | {"is_cache": True}, "Overwrite"),
    (CODE, Files(), NEW_CODE | APPEND, "Append"),
    (CODE, Files(), APPEND, "made with --map a:f"),
    (CODE, Files(), APPEND | {"follows_recipe": False}, "Append"),
    (Dataset(), Files("moved"), APPEND, "Append"),
    (Dataset(), Files("grown"), APPEND, "Append continuing 0"),
    (Dataset(), Files("changed"), APPEND, "a has changed"),
    (Dataset(), Files("changed"), APPEND | {"if_changed": "add"}, "Append continuing 0"),
    (Dataset(), Files("changed"), APPEND | {"if_changed": "skip"}, "Append"),
    (Dataset(), Files("changed"), APPEND | {"if_changed": "replace"}, "Repair 0"),
    (Dataset(), Files("changed", lacking="b"), APPEND | {"if_changed": "replace"}, "together with b"),
    (Dataset([ingest("other")]), Files("changed"), APPEND | {"if_changed": "replace"}, "from another source"),
    (OTHER, Files(), APPEND, "another writer has changed the recipe"),
    (OTHER, Files(), APPEND | {"recipe": {"image": "png"}}, "Append"),
    (Dataset(recipe={"unknown": ["filters"]}), Files(), APPEND, "--filter, but the value is not on record"),
    (Dataset(recipe={"unknown": ["filters"]}), Files(), APPEND | {"given": frozenset(["filters"])}, "Append"),
    (HELD_OUT, Files(), APPEND | {"recipe": {"holdout": {"validation": 0.2, "test": 0.1}}}, "Append"),
    (HELD_OUT, Files(), APPEND | {"recipe": {"holdout": {"test": 0.1}}}, "Another holdout"),
    (OTHER, Files(), OVERWRITE, "Overwrite"),
    (EDITED, Files(), OVERWRITE, "undo the delete of version 2.*--discard-edits"),
    (EDITED, Files(), OVERWRITE | {"discard_edits": True}, "Overwrite"),
    (EDITED, Files(), OVERWRITE | {"loaded_versions": (3,)}, "Overwrite in place"),
    (Dataset(), Files(), OVERWRITE | {"loaded_versions": (3, 2)}, "has changed since these rows were loaded"),
]


def in_words(decision):
    words = [type(decision).__name__]
    words += [str(decision.position)] if hasattr(decision, "position") else []
    words += [f"continuing {position}" for position in getattr(decision, "continued", ())]
    return " ".join(words + ["in place"] * getattr(decision, "is_in_place", False))


@pytest.mark.parametrize("dataset, files, command, expected", TABLE)
def test_decide(dataset, files, command, expected):
    command = Command(job_id="own", **command)
    if expected.split()[0] in ("Create", "Append", "Rerun", "Overwrite", "Repair"):
        assert in_words(decide(dataset, files, command)) == expected
    else:
        with pytest.raises(DsioError, match=expected):
            decide(dataset, files, command)
