"""`--evaluate`: runs planned outputs against their source, before they are written."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hubconv.job.access import Access
from hubconv.job.bundles import PlannedOutput
from hubconv.job.results import OPERATIONS, OnProgress, reporter
from hubconv.job.source import Source
from hubconv.measuring.subject import CannotRun, check_runnable, check_scratch, language_model_in
from hubconv.measuring.texts import Text
from hubconv.output.scratch import scratch_folder
from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.engine.unwritten_file import UnwrittenFile, scratch_to_read
from hubconv_core.formats import json_file
from hubconv_core.plan import IMATRIX_FORMAT, Output
from hubconv_core.planner import Planner
from hubconv_core.receipt.records import Evaluation
from hubconv_core.source.model import Model
from hubconv_core.source.selection import Choice, select_model
from hubconv_core.source.tree import Tree
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import TARGETS
from hubconv_core.transforms.chain import Chain

_CONFIG = "config.json"


class Evaluator:
    """Making it refuses a source that cannot be run."""

    def __init__(self, source: Source, text: Text, access: Access) -> None:
        self.text = text
        self._original = language_model_in(source.planner, source.name)
        self._source = source
        self._access = access
        check_runnable(self._original)

    def obstacle(self, output: Output) -> CannotRun | None:
        """Reads the output back as far as its headers go, and says why it could not be run."""
        if TARGETS[output.target].container is Container.PNG:
            return CannotRun("A picture is made in one piece, and so cannot be run a layer at a time.")
        try:
            with scratch_folder() as scratch:
                self._opened(output, scratch)
        except CannotRun as refusal:
            return refusal
        return None

    def evaluate(
        self, members: Sequence[PlannedOutput], device: str | None, progress: OnProgress | None
    ) -> list[Evaluation]:
        # Only a job that runs a model pays for importing torch.
        from hubconv.measuring.running.jobs import compare

        outputs = [partial(self._opened, member.output) for member in members]
        report = reporter("evaluating", progress, self._access.cancel, OPERATIONS)
        return [
            Evaluation(
                kl=_rounded(max(found.kl, 0) / found.tokens),
                top_token_agreement=_rounded(found.agreements / found.tokens),
                tokens=found.tokens,
                text_sha256=self.text.sha256,
                text=self.text.given,
            )
            for found in compare(self._original, outputs, self.text, device, report)
        ]

    def _opened(self, output: Output, scratch: Path) -> Model:
        """Reads the output as it would read any source, so that the figures are about the very bytes."""
        model_part = next(file.part for file in output.files if file.part)
        files = [
            file for file in output.files if file.part in (None, model_part) and file.format != IMATRIX_FORMAT
        ]
        check_scratch(scratch, sum(map(scratch_to_read, files)))
        blobs: dict[str, Blob] = {file.path: UnwrittenFile(file, scratch) for file in files}
        if TARGETS[output.target].container is not Container.GGUF and _CONFIG not in blobs:
            blobs = self._with_config(blobs, [file.path for file in files if file.part])
        name = f"the {output.target} output"
        choice = Choice(family=self._source.choice.family)
        return language_model_in(Planner(Chain(select_model(Tree(blobs), name, choice))), name)

    def _with_config(self, blobs: dict[str, Blob], weights: Sequence[str]) -> dict[str, Blob]:
        """Makes a folder of an output that is one weights file."""
        config = json_file.dump(self._original.primary_parts[0].config)
        return {"model.safetensors": blobs[weights[0]], _CONFIG: MemoryBlob(_CONFIG, memoryview(config))}


def with_evaluation(member: PlannedOutput, evaluation: Evaluation) -> PlannedOutput:
    return replace(member, record=member.record.model_copy(update={"evaluation": evaluation}))


def _rounded(figure: float) -> float:
    # The order of sums differs between machines.
    return float(f"{figure:.4g}")
