"""Plans a conversion that runs the model first: for `--imatrix auto`, `--fit` or `--evaluate`.

Running takes long, so all that could refuse the job is asked before it, and earlier results are used again.
"""

from collections.abc import Callable, Sequence

from hubconv.job.access import Access
from hubconv.job.bundles import Bundle
from hubconv.job.given_files import open_given_file
from hubconv.job.planning import SuppliedImatrix, plan_bundles
from hubconv.job.request import Request
from hubconv.job.results import OnProgress
from hubconv.job.source import Source
from hubconv.measuring.evaluation import Evaluator, with_evaluation
from hubconv.measuring.imatrix_file import unreached_experts
from hubconv.measuring.importance import Measurer, notes_on_experts
from hubconv.measuring.subject import CannotRun, check_runnable
from hubconv.measuring.texts import Text, evaluation_text, given_text, measuring_text
from hubconv.output.opening import Earlier
from hubconv.output.sameness import will_be_the_same
from hubconv_core.blob import Blob, sha256_of
from hubconv_core.errors import Cancelled, HubconvError, UsageError
from hubconv_core.formats.imatrix import read_imatrix
from hubconv_core.phrases import Phrase, Setting, as_flag
from hubconv_core.receipt.records import Evaluation, GivenFile, Measured, OutputRecord

_NOT_ON_A_SERVER = "This server runs no model."
_NOT_IN_A_DRY_RUN = (
    "A dry run measures nothing, so any types for a size are those of the standard mixes. Run `hubconv "
    "imatrix` first to see the real choice."
)
_NOTHING_TO_GAIN = "An importance matrix would change nothing here, so none was measured."
_SAME_TEXT = "The importance matrix was measured on that text, so hubconv's own was used to evaluate."


# It refuses outputs that could not be written, and lists those that are there.
Look = Callable[[Sequence[Bundle]], list[Earlier]]


class MeasuringPlanner:
    def __init__(
        self, request: Request, source: Source, access: Access, progress: OnProgress | None, look: Look
    ) -> None:
        self._request = request
        self._source = source
        self._access = access
        self._progress = progress
        self._look = look
        # What the latest plan was made with.
        self.imatrix: SuppliedImatrix | None = None
        self._text = given_text(request.text, access) if request.text else None

    def plan(self) -> list[Bundle]:
        request = self._request
        if self._access.hub_only and (request.evaluate or request.asks_to_measure):
            raise HubconvError(_NOT_ON_A_SERVER, "Use hubconv on a machine of your own.")
        evaluator = Evaluator(self._source, evaluation_text(), self._access) if request.evaluate else None
        if request.asks_to_measure:
            bundles = self._with_measurement()
        elif request.measures:
            bundles = self._with_measurement_if_possible()
        else:
            bundles = self._planned(None)
        return self._evaluated(bundles, evaluator) if evaluator else bundles

    def _planned(self, imatrix: SuppliedImatrix | None, *remarks: str) -> list[Bundle]:
        self.imatrix = imatrix
        return _remarking(
            plan_bundles(self._request, self._source, self._access, self._progress, imatrix), remarks
        )

    def _with_measurement_if_possible(self) -> list[Bundle]:
        if self._access.hub_only:
            return self._planned(None, _NOT_ON_A_SERVER)
        try:
            return self._with_measurement()
        except CannotRun as obstacle:
            if self._request.text:
                raise
            return self._planned(None, f"Nothing was measured. {obstacle.worded(as_flag)}")

    def _with_measurement(self) -> list[Bundle]:
        measurer = Measurer(self._source, self._text or measuring_text(), self._access)
        measured = Measured(key=measurer.key, text_sha256=measurer.text.sha256, text=measurer.text.given)
        file = measurer.kept()
        if file is None:
            check_runnable(measurer.model)
            blank = measurer.blank()
            record = GivenFile(name=blank.name, sha256="", measured=measured)
            bundles = self._planned(SuppliedImatrix(blank, record, is_blank=True))
            if not any(member.gains_from_imatrix for bundle in bundles for member in bundle.members):
                return self._planned(None, *([_NOTHING_TO_GAIN] if self._request.asks_to_measure else []))
            file = self._beside_earlier_outputs(measurer, self._look(bundles))
            if file is None and self._request.dry_run:
                return _remarking(bundles, [_NOT_IN_A_DRY_RUN])
        file = file or self._measure(measurer)
        file.digest = file.digest or sha256_of(file)
        record = GivenFile(name=file.name, sha256=file.digest, measured=measured)
        kept = [f"The importance matrix is kept in {measurer.kept_path}."] if measurer.kept() else []
        return self._planned(SuppliedImatrix(file, record), *notes_on_experts(unreached_experts(file)), *kept)

    def _measure(self, measurer: Measurer) -> Blob:
        try:
            return measurer.measure_and_keep(self._request.device, self._progress)
        except HubconvError as error:
            if self._request.asks_to_measure or isinstance(error, Cancelled | CannotRun | UsageError):
                raise
            without = Phrase("With --imatrix=none, the size is met without measuring.")
            raise HubconvError(error.cause, *error.remedies, without) from error

    def _beside_earlier_outputs(self, measurer: Measurer, earlier: Sequence[Earlier]) -> Blob | None:
        """Finds the copy that an earlier run wrote or published. A new machine has no cache."""
        for output in earlier:
            given = output.record.options.imatrix
            copy = output.record.imatrix_file
            if not copy or not given or not given.measured or given.measured.key != measurer.key:
                continue
            try:
                blob, _ = open_given_file(Setting("imatrix"), f"{output.place}/{copy.path}", self._access)
            except Cancelled:
                raise
            except HubconvError:
                continue
            if blob.digest == given.sha256 and measurer.is_this(blob):
                return blob
        return None

    def _evaluated(self, bundles: Sequence[Bundle], evaluator: Evaluator) -> list[Bundle]:
        members = {member: member for bundle in bundles for member in bundle.members}
        obstacles = {
            member: obstacle for member in members if (obstacle := evaluator.obstacle(member.output))
        }
        if len(obstacles) == len(members):
            first = next(iter(obstacles.values()))
            raise HubconvError(first.cause, Phrase("Leave --evaluate out."))
        for member, obstacle in obstacles.items():
            members[member] = member.remarking(f"It was not evaluated. {obstacle.cause.worded(as_flag)}")
        remarks = self._choose_text(evaluator)
        earlier = [each.record for each in self._look(bundles)]
        known = {member: _known_evaluation(member.record, earlier, evaluator.text) for member in members}
        pending = [member for member in members if member not in obstacles and not known[member]]
        if pending and not self._request.dry_run:
            evaluations = evaluator.evaluate(pending, self._request.device, self._progress)
            known |= zip(pending, evaluations, strict=True)
        members |= {member: with_evaluation(member, found) for member, found in known.items() if found}
        return _remarking([Bundle([members[each] for each in bundle.members]) for bundle in bundles], remarks)

    def _choose_text(self, evaluator: Evaluator) -> list[str]:
        """Evaluates on `--text` unless that is what was measured on, and gives any remark on that."""
        request = self._request
        if self._text is None or request.measures:
            return []
        if request.imatrix_file:
            blob, _ = open_given_file(Setting("imatrix"), request.imatrix_file, self._access)
            measurement = read_imatrix(blob).measurement
            if measurement and measurement.text_sha256 == self._text.sha256:
                return [_SAME_TEXT]
        evaluator.text = self._text
        return []


def _known_evaluation(
    planned: OutputRecord, earlier: Sequence[OutputRecord], text: Text
) -> Evaluation | None:
    for old in earlier:
        if old.evaluation and old.evaluation.text_sha256 == text.sha256 and will_be_the_same(old, planned):
            return old.evaluation
    return None


def _remarking(bundles: list[Bundle], remarks: Sequence[str]) -> list[Bundle]:
    """Adds remarks on the whole job, which the last output carries."""
    *others, last = bundles
    return [*others, Bundle([*last.members[:-1], last.members[-1].remarking(*remarks)])]
