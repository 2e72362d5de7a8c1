"""What Convert would do, from a dry run with all of the visitor's options."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from hubconv import HubconvError, Result
from hubconv.job.bundles import default_name
from hubconv.job.placeholders import with_name
from hubconv.job.request import Request
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.tables.targets import label_of
from hubconv_space import planning
from hubconv_space.choosing.form import Form
from hubconv_space.limits import Limits, files_to_write, restricted_sources
from hubconv_space.visitor import Visitor


@dataclass(frozen=True)
class Place:
    """A repo that the job writes to."""

    repo: str
    visibility: str | None
    # None until the visitor has signed in.
    url: str | None = None


@dataclass
class Preview:
    form: Form
    plan: Result | None = None
    # What keeps the job from starting. There may be a plan all the same.
    problem: HubconvError | None = None
    needs_sign_in: bool = False
    places: list[Place] = field(default_factory=list)
    to_confirm: str | None = None

    @property
    def total_bytes(self) -> int:
        return sum(file.bytes for file in files_to_write(self.plan)) if self.plan else 0

    @property
    def weights_read(self) -> list[str]:
        """Lists the source's weights files that the outputs come from. An app may prefer one of several."""
        outputs = self.plan.outputs if self.plan else []
        return list(dict.fromkeys(file.part for output in outputs for file in output.files if file.part))

    @property
    def is_all_there(self) -> bool:
        return self.plan is not None and all(output.status == "up to date" for output in self.plan.outputs)

    @property
    def sizes(self) -> dict[str, int]:
        """Gives the size of each ticked format's weights."""
        outputs = self.plan.outputs if self.plan else []
        return {output.target: output.weight_bytes for output in outputs if not output.fit}


def preview_of(form: Form, visitor: Visitor, limits: Limits, unused_folder: Path) -> Preview:
    preview = Preview(form)
    access = planning.access_for(visitor.sign_in)
    try:
        request = form.request()
        preview.needs_sign_in = request.publishes and not visitor.sign_in
        if preview.needs_sign_in:
            # The sizes are those of a download, and only an account can look at the destination.
            preview.plan = planning.plan(_as_download(request), access, limits, unused_folder)
            preview.places = _likely_places(request, preview.plan)
        else:
            preview.plan = planning.plan(request, access, limits, unused_folder)
            preview.places = _places(preview.plan)
            preview.to_confirm = planning.statement_to_confirm(request, preview.plan)
        limits.check(request, preview.plan)
    except HubconvError as error:
        preview.problem = error
    return preview


def _as_download(request: Request) -> Request:
    return replace(request, push=False, pr=False, repo=None, private=False, public=False, gated=False)


def _places(plan: Result) -> list[Place]:
    published = [(output.url, output.visibility) for output in plan.outputs if output.url]
    return [
        Place(planning.address_of(url).repo, visibility, url) for url, visibility in dict.fromkeys(published)
    ]


def _likely_places(request: Request, plan: Result) -> list[Place]:
    name = plan.source.name
    suffix = lora_suffix(plan.source, (lora.source for lora in plan.loras))
    if request.repo:
        repos = [with_name(request.repo, name, suffix)]
    elif request.pr:
        repos = [name]
    else:
        repos = [default_name(name, label_of(output.target, output.fit), suffix) for output in plan.outputs]
    usual = "private" if restricted_sources(plan) else "public"
    visibility = None if request.pr else request.visibility or usual
    return [Place(repo if "/" in repo else f"you/{repo}", visibility) for repo in dict.fromkeys(repos)]
