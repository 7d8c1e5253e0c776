"""Folders of media, with or without metadata."""

from dsio.sizes import counted
from dsio.sources.folder.bare import plan_media
from dsio.sources.folder.layout import Layout
from dsio.sources.folder.media_kinds import SHARED_NAME
from dsio.sources.folder.survey import Survey
from dsio.sources.interface import Plan, Request, Source


class FolderSource(Source):
    """The rows are the metadata's where there is any, and otherwise the media files."""

    def plan(self, request: Request) -> Plan:
        folder = Layout(request.files, request.reading.files)
        if len(folder.files) == len(folder.metadata) or not (folder.media or folder.metadata):
            return Plan([], [])
        if not folder.metadata:
            plan = plan_media(request, folder)
        elif request.reading.streaming:
            plan = Survey(request, folder).unread_plan()
        else:
            plan = Survey(request, folder).plan()
        plan.shared[SHARED_NAME] = folder.media_kinds
        plan.counts.ignored += len(folder.passed_over)
        if folder.passed_over:
            plan.warnings.append(
                f"ignored {counted(len(folder.passed_over), 'zip member')} whose name another file has, or leaves "
                f"the zip's folder, such as {folder.passed_over[0].name}"
            )
        if not request.reading.options.split:
            plan.warnings += folder.warnings()
        return plan
