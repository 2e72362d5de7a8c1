"""A conversion with `--push` or `--pr`."""

import shlex
from collections.abc import Sequence

from hubconv.local_conversion import LocalConversion
from hubconv.planning import Bundle, job_result, output_result
from hubconv.publishing.folder import check_intact, prepare, publish_from_disk, with_outcome
from hubconv.publishing.publication import Publication, plan_publications
from hubconv.publishing.rights import Account
from hubconv.publishing.streaming import Stream
from hubconv.request import Request
from hubconv.results import OnProgress, Result
from hubconv.sources import Access, Source
from hubconv.verification import files_of
from hubconv_core.errors import Cancelled, HubconvError


def convert_and_publish(
    request: Request, source: Source, bundles: Sequence[Bundle], access: Access, progress: OnProgress | None
) -> Result:
    account = Account(access.hub)
    if any(each.snapshot and each.snapshot.offline for each in source.with_others):
        raise HubconvError("The Hub could not be reached, so nothing can be published. Check the network.")
    if request.output:
        result, publications = _through_disk(request, source, bundles, account, access, progress)
    else:
        members = [member for bundle in bundles for member in bundle.members]
        publications = plan_publications(account, request, [member.record for member in members])
        stream = Stream(members, publications)
        outputs = [output_result(member.output, member.record, None, "planned") for member in members]
        result = job_result(
            source, outputs, source.bytes_fetched + stream.schedule.fetch_size, stream.scratch_bytes
        )
        if not request.dry_run:
            stream.publish(access, progress, request.threads)
    outputs = [with_outcome(output, index, publications) for index, output in enumerate(result.outputs)]
    return result.model_copy(update={"outputs": outputs})


def _through_disk(
    request: Request,
    source: Source,
    bundles: Sequence[Bundle],
    account: Account,
    access: Access,
    progress: OnProgress | None,
) -> tuple[Result, list[Publication]]:
    """The local output is finished first, so that no failure to publish can cost it."""
    work = LocalConversion(request, source, bundles, skip_done=True)
    publications = plan_publications(account, request, list(work.records.values()))
    if request.dry_run:
        return work.result(), publications
    result = work.run(access, progress, before_work=lambda: prepare(publications))
    records, roots = list(work.records.values()), list(work.folders.values())
    for index in [index for publication in publications for index in publication.pending]:
        if result.outputs[index].status == "up to date":
            check_intact(files_of([records[index]], roots[index]), [records[index]], access, progress)
    try:
        publish_from_disk(publications, records, roots, progress)
    except Cancelled:
        raise
    except HubconvError as error:
        kept = request.output if request.file_name else roots[0]
        flags = ["--pr"] * request.pr + [f"--{request.visibility}"] * bool(request.visibility)
        command = shlex.join(["hubconv", "push", str(kept), "--repo", publications[0].repo, *flags])
        raise HubconvError(f"{error} The local output was kept: `{command}` publishes it.") from error
    return result, publications
