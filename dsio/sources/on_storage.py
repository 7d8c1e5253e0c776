"""The source of `convert` and `load_dataset`: tars or a media folder, on a disk or an object store."""

import os
from collections.abc import Iterable
from typing import Any

from dsio.errors import OptionError, SourceError
from dsio.features.media.kinds import KINDS
from dsio.sizes import counted
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.folder.bare import plan_media
from dsio.sources.folder.layout import Layout, suffix
from dsio.sources.folder.survey import Survey
from dsio.sources.listing import list_sources
from dsio.sources.plan import Input, Plan, Tick
from dsio.sources.tar.planning import is_tar, plan_tars
from dsio.storage import Storage, urls
from dsio.store import layout

Location = str | os.PathLike[str]


class StoredSource:
    is_dict = True
    one_pass = False

    def __init__(self, given: Location | Iterable[Location], options: dict[str, Any]) -> None:
        locations = [given] if isinstance(given, str | os.PathLike) else list(given)
        if not locations or not all(
            isinstance(location, str | os.PathLike) and os.fspath(location) for location in locations
        ):
            raise OptionError("the source must be a path or URL, or a list of them")
        self._urls = [urls.absolute(location) for location in locations]
        self._storage = Storage(options)
        self._files: list[SourceFile] = []
        self.names = self.identity = [urls.public(url) for url in self._urls]
        self.functions: list[Any] = []
        self.info: dict[str, Any] = {}

    def discover(self, output: str | None, tick: Tick) -> dict[str, Input]:
        if output:
            self._check_apart(output, self._urls)
        listing = list_sources(self._urls, self._storage, tick)
        self._files = listing.files
        if output:
            self._check_apart(output, listing.folders)
            if inside := next((file for file in listing.files if file.url.startswith(output + "/")), None):
                raise SourceError(
                    f"the source file {urls.public(inside.url)} lies inside the output; name another output"
                )
        for file in listing.files:
            if not file.url.isascii() and file.url.encode(errors="replace").decode() != file.url:
                raise SourceError(f"the name of {file.url!a} is not valid UTF-8; rename it")
        return {found[0]: found for file in listing.files if (found := file.input)}

    def landmarks(self) -> list[Input]:
        spread = self._files[:: max(1, len(self._files) // 4)] + self._files[-1:]
        return [file.input for file in spread if file.size >= 0 and file.input[0] == file.url]

    @staticmethod
    def _check_apart(output: str, sources: list[str]) -> None:
        for source in sources:
            if urls.is_within(output, source):
                raise SourceError(
                    f"the output {urls.public(output)} lies inside the source {urls.public(source)}; "
                    "name a folder outside it"
                )

    def plan(self, context: Context, skip: set[str], local_output: bool, tick: Tick) -> Plan:
        kind, files = context.options.kind, self._files
        if shard := next(
            (
                file
                for file in files
                if file.name.endswith((".arrow", ".parquet")) and layout.job_of(urls.base_name(file.name))
            ),
            None,
        ):
            raise SourceError(
                f"the source holds a dataset that dsio stored ({shard.name}); "
                "open that with dsio.load_from_disk, or move it out of the source"
            )
        tars = [file for file in files if is_tar(file)] if kind != "folder" else []
        if kind == "tar" and not tars:
            tars = [file for file in files if file.url in self._urls]  # named one by one, whatever they are called
        if tars:
            plan = plan_tars(context, tars, skip, tick)
            ignored = [file for file in files if not is_tar(file) and file.url not in self._urls]
        elif kind == "tar":
            raise self._empty("tars")
        else:
            plan, ignored = self._plan_folder(context, skip, local_output, tick)
        plan.counts.ignored += len(ignored) + context.ledger.counts.ignored
        plan.warnings += context.ledger.warnings.values()
        if media := [file for file in ignored if suffix(file) in KINDS]:
            why = "beside the tars (--kind folder reads them)" if tars else "that no metadata row names"
            plan.warnings.append(f"ignored {counted(len(media), 'media file')} {why}, such as {media[0].name}")
        if others := [
            file
            for file in ignored
            if suffix(file) not in KINDS and not urls.base_name(file.name).upper().startswith(("README", "LICEN"))
        ]:
            plan.warnings.append(f"ignored {counted(len(others), 'file')} outside any sample, such as {others[0].name}")
        return plan

    def _plan_folder(
        self, context: Context, skip: set[str], local_output: bool, tick: Tick
    ) -> tuple[Plan, list[SourceFile]]:
        folder = Layout(self._files, context.files)
        if len(folder.files) == len(folder.metadata) or not (folder.media or folder.metadata):
            raise self._empty("tars, images, audio or video")
        if not folder.metadata:
            plan, ignored = plan_media(context, folder, skip, local_output)
        else:
            survey = Survey(context, folder, skip, local_output)
            plan, ignored = (survey.unread_plan(), []) if context.streaming else survey.plan(tick)
        plan.counts.ignored += len(folder.passed_over)
        if folder.passed_over:
            plan.warnings.append(
                f"ignored {counted(len(folder.passed_over), 'zip member')} whose name another file has, or leaves "
                f"the zip's folder, such as {folder.passed_over[0].name}"
            )
        plan.warnings += [] if context.options.split else folder.warnings()
        return plan, ignored

    def _empty(self, wanted: str) -> SourceError:
        what = f"holds no {wanted}, only files such as {self._files[0].name}" if self._files else "is empty"
        return SourceError(f"the source {', '.join(self.names[:3])} {what}")
