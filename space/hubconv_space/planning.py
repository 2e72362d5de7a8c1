"""A request as this server carries it out. The page, the endpoints and the worker all plan through here."""

from dataclasses import replace
from pathlib import Path

from hubconv import Result
from hubconv.api.convert import carry_out
from hubconv.hub.address import Address
from hubconv.job.access import Access
from hubconv.job.opening import hub_address
from hubconv.job.request import Request
from hubconv.job.results import OnProgress
from hubconv_space.limits import Limits, RunItYourself, restricted_sources
from hubconv_space.visitor import SignIn


def access_for(sign_in: SignIn | None, patience: int | None = None) -> Access:
    if sign_in is None:
        return Access(token=False, hub_only=True, patience=patience)
    return Access(sign_in.token, hub_only=True, account_name=sign_in.name, patience=patience)


def plan(request: Request, access: Access, limits: Limits, output: Path) -> Result:
    """Gives what the request would do, from headers alone. `output` is a folder that does not exist."""
    if request.asks_to_measure:
        raise RunItYourself("This server runs no model, so it cannot measure an importance matrix.", request)
    return run(replace(request, dry_run=True), access, limits, output)


def run(
    request: Request, access: Access, limits: Limits, output: Path, progress: OnProgress | None = None
) -> Result:
    if request.publishes:
        # A file that is larger than that is converted straight into its upload.
        return carry_out(replace(request, max_scratch=limits.disk_bytes), access, progress)
    return carry_out(replace(request, output=output), access, progress)


def pinned(request: Request, planned: Result) -> Request:
    """Names the commits of a plan, so that what was checked is what is converted."""
    source = planned.source
    return replace(
        request,
        source=f"hf://{source.repo}",
        revision=source.commit,
        file=source.file,
        component=source.component,
        onto=planned.base.pinned if planned.base else None,
        lora=tuple(lora.pinned for lora in planned.loras),
    )


def address_of(url: str) -> Address:
    """Reads the repo, and the revision of any pull request, from an output's URL."""
    return hub_address(url, hub_only=True)


def statement_to_confirm(request: Request, planned: Result) -> str | None:
    """Gives what a visitor must agree to, if private or gated weights would become visible to others."""
    if request.visibility in (None, "private"):
        return None
    repos = {address_of(output.url).repo for output in planned.outputs if output.url}
    exposed = [name for name in restricted_sources(planned) if name not in repos]
    if not exposed:
        return None
    verb = "is" if len(exposed) == 1 else "are"
    return (
        f"{' and '.join(exposed)} {verb} private or gated. I may share the weights, and I want them in a "
        f"{request.visibility} repo."
    )
