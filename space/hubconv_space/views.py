"""The page's HTML. Every string from a repo or a visitor passes through `_text`."""

import html
import re
import time
from collections.abc import Iterable
from urllib.parse import quote

from markdown_it import MarkdownIt

from hubconv import Cancelled, HubconvError, Inspection, OutputResult, Progress
from hubconv.card.tables import percent
from hubconv.job.failures import remarks_on
from hubconv.job.results import TargetSummary
from hubconv_core.markdown import printable
from hubconv_core.tables.ladder import LADDER, RUNGS
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS
from hubconv_core.units import format_size
from hubconv_space.jobs import Job
from hubconv_space.limits import RunItYourself
from hubconv_space.wording import as_field

HEADER = "<h1>hubconv</h1><p>Convert a Hub model to the format that your loader wants.</p>"
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


def _text(value: str) -> str:
    return _inert(html.escape(printable(value)))


def _inert(markup: str) -> str:
    """Escapes the characters that Gradio's template engine would act on."""
    return markup.translate({ord(character): f"&#{ord(character)};" for character in "{}$`"})


def _panel(content: str, kind: str = "") -> str:
    return f'<div class="panel {kind}" role="{"alert" if kind == "error" else "status"}">{content}</div>'


def _list(items: Iterable[str]) -> str:
    return "".join(("<ul>", *(f"<li>{item}</li>" for item in items), "</ul>"))


def notice(sentence: str) -> str:
    return _panel(f"<p>{_text(sentence)}</p>", "quiet")


def failure(error: HubconvError) -> str:
    if isinstance(error, Cancelled):
        return notice(
            " ".join(["Cancelled. The work has stopped, and its files are gone.", *remarks_on(error)])
        )
    command = f"<pre>{_text(error.command)}</pre>" if isinstance(error, RunItYourself) else ""
    sentence = error.worded(as_field)
    return _panel(f"<p>{_text(' '.join(sentence.split()))}</p>{command}", "error")


def model_summary(inspection: Inspection) -> str:
    source = inspection.source
    badge = ' <span class="badge">private or gated</span>' if source.restricted else ""
    heading = f"<h3>{_text(source.name)}{badge}</h3>"
    if inspection.candidates:
        return _panel(f"{heading}<p>This repo holds several models. Choose one below.</p>")
    main = [part for part in inspection.parts if part.role == "model"]
    parameters = sum(part.parameters for part in main)
    size = sum(part.bytes for part in inspection.parts)
    facts = {
        "Model": main[0].family,
        "Parameters": f"{parameters / 1e9:.1f} B" if parameters >= 1e9 else f"{parameters / 1e6:,.1f} M",
        "Weights": f"{format_size(size)}, {next(iter(main[0].dtypes), '')}",
        "Commit": str(source.commit)[:8],
    }
    listed = "".join(f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in facts.items())
    refusals = [
        f"<b>{formats}</b>: {_text(reason)}" for formats, reason in inspection.refusals(as_field).items()
    ]
    unfit = (
        f"<details><summary>Formats that do not fit ({len(refusals)})</summary>{_list(refusals)}</details>"
    )
    return _panel(f"{heading}<dl>{listed}</dl>{_picks(inspection)}{unfit if refusals else ''}")


def _picks(inspection: Inspection) -> str:
    rows = [
        f"<tr><td>{_text(group.place)}</td><td><b>{group.pick}</b></td><td>{group.picked.size}</td></tr>"
        for group in inspection.groups
        if group.picked
    ]
    heading = "<tr><th>Where it runs</th><th>Recommended</th><th>Size</th></tr>"
    return f'<table class="picks">{heading}{"".join(rows)}</table>' if rows else ""


def target_choices(inspection: Inspection) -> list[tuple[str, str]]:
    """Lists the targets that fit. The recommended ones come first, and the page ticks the first of all."""
    picks = {(group.loader, group.pick) for group in inspection.groups}
    fitting = [each for each in inspection.targets if each.bytes is not None]
    fitting.sort(key=lambda each: (each.loader, each.target) not in picks)
    return [*((_choice_label(each), each.target) for each in fitting), *_ladder_choice(inspection)]


def _ladder_choice(inspection: Inspection) -> list[tuple[str, str]]:
    loader = next((each.loader for each in inspection.targets if each.target == RUNGS[0].name), None)
    return [
        (
            f"{LADDER.name} · {format_size(group.ladder.bytes)} · {len(group.ladder.targets)} types",
            LADDER.name,
        )
        for group in inspection.groups
        if group.ladder and group.loader == loader
    ]


def _choice_label(target: TargetSummary) -> str:
    return f"{target.target} · {target.size} · {LOADERS[str(target.loader)].title}"


def target_guide() -> str:
    rows = (f"<b>{target.name}</b>: {_text(target.summary)}" for target in (*TARGETS.values(), LADDER))
    return f'<details class="guide"><summary>What the formats are</summary>{_list(rows)}</details>'


def running(job: Job, place_in_line: int) -> str:
    if place_in_line:
        return notice(f"Waiting: you are number {place_in_line} in the queue. Keep this page open.")
    if not job.progress:
        return notice("Starting…")
    # While shards are still being written, an upload's speed says nothing about the time left.
    first = next((state.stage for state, _ in job.progress.values() if state.done < state.total), None)
    bars = "".join(
        _bar(state, time.monotonic() - began if state.stage == first else 0)
        for state, began in job.progress.values()
    )
    return _panel(f'{bars}<p class="hint">Keep this page open: closing it cancels the job.</p>')


def _bar(state: Progress, seconds: float) -> str:
    figures = f"{format_size(state.done)} of {format_size(state.total)}"
    if 0 < state.done < state.total and seconds > 1:
        left = (state.total - state.done) * seconds / state.done
        figures += f" · {format_size(state.done / seconds)}/s · "
        figures += f"{left / 60:.0f} min left" if left > 90 else f"{left:.0f} s left"
    return (
        f'<div class="stage"><b>{_text(state.stage.capitalize())}</b><span>{figures}</span></div>'
        f'<progress max="{max(state.total, 1)}" value="{state.done}"></progress>'
    )


def download_route(job: Job) -> str:
    return f"/gradio_api/file={quote(str(job.download))}"


def finished(job: Job, keep_seconds: float) -> str:
    outputs = job.result.outputs if job.result else []
    panels = [_outcome(output, card) for output, card in zip(outputs, job.cards, strict=True)]
    if job.download:
        link = f'<a class="go" href="{download_route(job)}" download>Download {_text(job.download.name)}</a>'
        panels.insert(
            0,
            _panel(
                f'{link}<p class="hint">It stays here for up to {keep_seconds / 60:.0f} minutes.</p>', "done"
            ),
        )
    return "".join(panels)


def _outcome(output: OutputResult, card: dict[str, str]) -> str:
    # The source's size is that of the language model, without its vision tower.
    sizes = (
        f"{format_size(output.source_bytes)} → {format_size(output.weight_bytes - output.projector_bytes)}"
    )
    error = f", weight error {percent(output.error.relative)}" if output.error else ""
    parts = [f"<h3>{_text(output.target)}: {_text(output.outcome)}</h3><p>{sizes}{error}</p>"]
    if output.url:
        label = output.url.split("/", 3)[-1]
        parts.append(
            f'<a class="go" href="{_text(output.url)}" target="_blank" rel="noopener">Open {_text(label)}</a>'
        )
        parts.append(f'<p class="hint">The repo is {_text(str(output.visibility))}.</p>')
    parts += [f'<p class="hint">{_text(note)}</p>' for note in output.remarks]
    if card.get("picture"):
        # Inline: Gradio serves its cached files to anyone, and the source may be private.
        parts.append(f'<img alt="The weights\' error" src="data:image/png;base64,{card["picture"]}">')
    if card:
        rendered = _inert(_MARKDOWN.render(_as_plain_markdown(card["text"])))
        parts.append(
            f'<details open><summary>Model card</summary><div class="card">{rendered}</div></details>'
        )
    return _panel("".join(parts), "done")


def _as_plain_markdown(card: str) -> str:
    """Drops what the page does not show: metadata, pictures, comments, folds, and links to files on disk."""
    body = card.partition("\n---\n")[2]
    body = re.sub(r"(?m)^(!\[.*|<!--.*-->|</details>)$", "", body)
    body = re.sub(r"(?m)^<details><summary>(.*)</summary>$", r"## \1", body)
    return re.sub(r"\[(`[^`]+`)\]\(\./[^)]+\)", r"\1", body)
