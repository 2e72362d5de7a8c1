"""A conversion with `--push` or `--pr`."""

import shlex
from collections.abc import Callable, Sequence
from itertools import product

from hubconv.job.access import Access
from hubconv.job.bundles import Bundle, PlannedOutput, job_result, output_result
from hubconv.job.failures import add_remarks
from hubconv.job.request import Request
from hubconv.job.results import OnProgress, Result, reporter
from hubconv.job.source import Source
from hubconv.output.comparing import records_with_hashes
from hubconv.output.kept_work import Spread
from hubconv.output.local_conversion import LocalConversion
from hubconv.output.opening import Earlier
from hubconv.output.sameness import may_be_the_same
from hubconv.publishing.delivery import delivering, prepare
from hubconv.publishing.from_disk import publish_from_disk, with_outcome
from hubconv.publishing.publication import Publication, plan_publications
from hubconv.publishing.rights import Account
from hubconv.publishing.streaming import Stream
from hubconv_core.errors import HubconvError


def convert_and_publish(
    request: Request,
    source: Source,
    bundles: Sequence[Bundle],
    access: Access,
    progress: OnProgress | None,
    spread: Spread | None,
) -> Result:
    account = Account(access.hub, access.account_name)
    if any(each.snapshot and each.snapshot.offline for each in source.with_others):
        raise HubconvError("The Hub could not be reached, so nothing can be published.", "Check the network.")
    if request.output:
        result, publications = _through_disk(request, source, bundles, account, access, progress, spread)
    else:
        members = [member for bundle in bundles for member in bundle.members]
        publications = plan_publications(account, request, [member.record for member in members])
        if not request.dry_run and not request.overwrite:
            _compare_with_first_release(
                members, publications, reporter("comparing", progress, access.cancel), request.threads
            )
        stream = Stream(request, members, publications)
        fetched_for_planning = source.bytes_fetched
        if not request.dry_run:
            stream.publish(access, progress, spread)
        outputs = [
            output_result(member.remarking(*stream.notes_on(index)), member.record, None, "planned")
            for index, member in enumerate(members)
        ]
        result = job_result(source, outputs, fetched_for_planning + stream.fetch_bytes, stream.scratch_bytes)
    outputs = [with_outcome(output, index, publications) for index, output in enumerate(result.outputs)]
    return result.model_copy(update={"outputs": outputs})


def look_at_repos(request: Request, bundles: Sequence[Bundle], access: Access) -> list[Earlier]:
    """Lists the outputs in the repos that these would go to, and refuses any that are in the way."""
    account = Account(access.hub, access.account_name)
    records = [record for bundle in bundles for record in bundle.records]
    return [
        each for publication in plan_publications(account, request, records) for each in publication.earlier
    ]


def _compare_with_first_release(
    members: Sequence[PlannedOutput],
    publications: Sequence[Publication],
    report: Callable[[int, int], None],
    threads: int | None,
) -> None:
    """Finds a local model's GGUF files from hubconv 0.1.0, which lack only the newer metadata."""
    plans = {}
    for publication in publications:
        for index, old in product(publication.pending, publication.earlier_outputs):
            plan = members[index].comparable_to(old)
            if plan is not members[index] and may_be_the_same(old, plan.record):
                plans[index] = plan
    records = dict(zip(plans, records_with_hashes(list(plans.values()), report, threads), strict=True))
    for publication in publications:
        publication.take_those_there(records)


def _through_disk(
    request: Request,
    source: Source,
    bundles: Sequence[Bundle],
    account: Account,
    access: Access,
    progress: OnProgress | None,
    spread: Spread | None,
) -> tuple[Result, list[Publication]]:
    """Finishes the local output and then publishes it, so that no failure to publish can cost it."""
    work = LocalConversion(request, source, bundles, skip_done=True)
    publications = plan_publications(account, request, list(work.records.values()))
    if request.dry_run:
        return work.dry_run(), publications
    result = None
    try:
        with delivering(publications, progress) as uploader:
            result = work.run(access, progress, spread, before_work=lambda: prepare(publications))
            roots = [folder.folder for folder in work.folders.values()]
            publish_from_disk(publications, list(work.records.values()), roots, uploader)
    except BaseException as error:
        if result:
            add_remarks(error, _ways_to_publish_later(request, work, publications))
        raise
    return result, publications


def _ways_to_publish_later(
    request: Request, work: LocalConversion, publications: Sequence[Publication]
) -> list[str]:
    flags = [
        f"--{name}" for name in ("pr", "private", "public", "gated", "overwrite") if getattr(request, name)
    ]
    folders = list(work.folders.values())
    commands = [
        shlex.join(["hubconv", "push", str(folders[index].path), "--repo", publication.repo, *flags])
        for publication in publications
        for index in publication.pending
    ]
    return [f"The local output was kept: `{command}` publishes it." for command in dict.fromkeys(commands)]
