"""Works out the questions that the page asks next: which model, which app, and which formats."""

from contextlib import suppress
from dataclasses import dataclass, field

from hubconv import HubconvError, Inspection, UsageError
from hubconv.job.results import LORA_FAMILY, PartSummary, TargetGroup
from hubconv_core.errors import OutsideFailure
from hubconv_core.tables.fit import FITTED
from hubconv_core.tables.loaders import LOADERS, SourceForm
from hubconv_core.tables.target_names import find_targets
from hubconv_space.apps import APPS, App, format_title
from hubconv_space.choosing.form import NO_FORMAT, Form
from hubconv_space.choosing.lookups import Lookups
from hubconv_space.choosing.offer import Offer, offer_for, reasons_against, usable_targets
from hubconv_space.fields import RECIPE_FIELDS
from hubconv_space.visitor import Visitor
from hubconv_space.wording import sentence_of


@dataclass
class Choices:
    """Each answer that is still missing leaves the fields after it empty."""

    form: Form
    # Why the model cannot be shown.
    problem: HubconvError | None = None
    # What the page has changed in the form by itself.
    remarks: list[str] = field(default_factory=list)
    # For a repo with several models: each one's size, by its value in the form.
    candidates: dict[str, int] = field(default_factory=dict)
    model: Inspection | None = None
    apps: list[App] = field(default_factory=list)
    # Those among them that only take a copy of any tensors, with nothing to say that they can run it.
    doubtful_apps: list[App] = field(default_factory=list)
    # Why other apps or formats do not take the model, by their titles.
    obstacles: dict[str, str] = field(default_factory=dict)
    app: App | None = None
    app_problem: HubconvError | None = None
    memory_problem: HubconvError | None = None
    offer: Offer | None = None
    ticked: list[str] = field(default_factory=list)

    @property
    def main_parts(self) -> list[PartSummary]:
        return [part for part in self.model.parts if part.role == "model"] if self.model else []

    @property
    def is_lora(self) -> bool:
        return any(part.family == LORA_FAMILY for part in self.main_parts)

    @property
    def fits_a_known_app(self) -> bool:
        sure = (app for app in self.apps if app not in self.doubtful_apps)
        return any(not LOADERS[app.loader].takes_any_tensors for app in sure)

    @property
    def settled(self) -> Form | None:
        """Gives the form with the page's own choices filled in, once it describes a job."""
        if not self.app or not self.offer or not (self.ticked or self.form["fit"]):
            return None
        return self.form.changed({"for": self.app.loader, "to": ",".join(self.ticked) or NO_FORMAT})


class Chooser:
    def __init__(self, form: Form, visitor: Visitor, lookups: Lookups) -> None:
        self._visitor = visitor
        self._lookups = lookups
        self._choices = Choices(form)

    def work_out(self) -> Choices:
        choices = self._choices
        if not choices.form["source"]:
            return choices
        try:
            self._find_model()
        except HubconvError as error:
            choices.problem = error
        if choices.model:
            self._find_apps(choices.model)
        if choices.app:
            try:
                self._find_formats(choices.app)
            except HubconvError as error:
                choices.app_problem = error
        if choices.offer and not choices.form["destination"]:
            self._change({"destination": "push" if self._visitor.sign_in else "download"})
        return choices

    def _find_model(self) -> None:
        choices = self._choices
        if "/" not in choices.form["source"].rstrip("/"):
            raise UsageError("A model's ID has two parts, as in org/model.")
        own, cleared = choices.form.for_its_model()
        try:
            found = self._inspect(own.without(["choice"]))
        except (OutsideFailure, UsageError):
            # A typo or an outage costs the visitor nothing that they have filled in.
            raise
        except HubconvError:
            self._move_on(own, cleared)
            raise
        self._move_on(own, cleared)
        for option, size in found.candidates.items():
            choices.candidates[option.removeprefix("--").replace(" ", "=", 1)] = size
        if own["choice"] in choices.candidates:
            found = self._inspect(own)
        else:
            self._change({"choice": ""})
        if not found.candidates:
            choices.model = found
        elif choices.form["choice"]:
            raise HubconvError("That folder holds several models.", "Give the URL of one of its files.")

    def _move_on(self, own: Form, cleared: list[str]) -> None:
        self._choices.form = own
        if cleared:
            fields = ", ".join(f"“{label}”" for label in cleared)
            self._choices.remarks.append(f"This is another model, so the page has reset {fields}.")

    def _find_apps(self, model: Inspection) -> None:
        choices = self._choices
        groups = {group.loader: group for group in (*self._groups_of_other_forms(model), *model.groups)}
        for app in APPS.values():
            if group := groups.get(app.loader):
                self._consider(app, group)
        if not choices.fits_a_known_app:
            usual = {app.usual[0] for app in APPS.values()}
            reasons = reasons_against(target for target in model.targets if target.target in usual)
            known = list(choices.obstacles.values())
            choices.obstacles |= {title: reason for title, reason in reasons.items() if reason not in known}
        wanted = APPS.get(choices.form["for"])
        if wanted in choices.apps:
            choices.app = wanted
            return
        if wanted:
            choices.remarks.append(f"“{wanted.title}” does not take this model.")
        if len(choices.apps) == 1 and choices.fits_a_known_app:
            choices.app = choices.apps[0]

    def _consider(self, app: App, group: TargetGroup) -> None:
        choices = self._choices
        usable = {target.target for target in usable_targets(group, self._filled_in)}
        if usable:
            choices.apps.append(app)
            if usable.isdisjoint([group.pick, *app.usual]) and not LOADERS[app.loader].takes_any_tensors:
                choices.doubtful_apps.append(app)
        elif reason := group.targets[0].reason:
            choices.obstacles[app.title] = sentence_of(reason)

    def _groups_of_other_forms(self, model: Inspection) -> list[TargetGroup]:
        """Asks the loaders that a plain look-up passes over.

        They read a calibrated model, or the single file that a repo may hold beside its pipeline.
        """
        found = {group.loader for group in model.groups if group.available}
        is_pipeline = any(part.role == "companion" for part in model.parts)
        groups = []
        for name, entry in LOADERS.items():
            is_calibrated = entry.needs_calibration and self._choices.form["calibration"]
            may_have_own_file = is_pipeline and entry.prefers is SourceForm.SINGLE_FILE
            if name not in found and not entry.takes_any_tensors and (is_calibrated or may_have_own_file):
                with suppress(HubconvError):
                    groups += self._inspect(self._choices.form, name).groups
        return groups

    def _find_formats(self, app: App) -> None:
        choices = self._choices
        found = self._inspect(choices.form, app.loader)
        if found.candidates:
            raise HubconvError(
                f"For {app.title}, this repo holds several models.", "Give the URL of one file."
            )
        group = next((each for each in found.groups if usable_targets(each, self._filled_in)), None)
        if group is None:
            reasons = (target.reason for target in found.targets if target.target in app.usual)
            raise HubconvError(next(filter(None, reasons), f"{app.title} takes no format of this model."))
        memory = None
        try:
            memory = choices.form.memory_bytes()
        except UsageError as error:
            choices.memory_problem = error
        choices.offer = offer_for(app, group, self._filled_in, memory)
        if not app.fitted_format:
            self._change({"fit": ""})
        self._tick(app, choices.offer)

    def _tick(self, app: App, offer: Offer) -> None:
        """Keeps the visitor's ticks where the app has those formats, and else follows the recommendation."""
        choices = self._choices
        if choices.form["to"] == NO_FORMAT:
            return
        wanted = self._wanted_targets(app)
        choices.ticked = [name for name in wanted if name in offer.targets]
        if dropped := [format_title(name) for name in wanted if name not in offer.targets]:
            choices.remarks.append(f"Not on offer for {app.title}, and so unticked: {', '.join(dropped)}.")
        self._change({"to": ",".join(choices.ticked)})
        if not choices.ticked and not choices.form["fit"]:
            choices.ticked = [offer.recommended.target]

    def _wanted_targets(self, app: App) -> list[str]:
        form = self._choices.form
        if not form["to"]:
            return []
        try:
            targets = find_targets([form["to"]], app.loader, fits=bool(form["fit"]))
        except UsageError as error:
            self._choices.remarks.append(sentence_of(error))
            return []
        return [target.name for target in targets if target.name not in FITTED]

    @property
    def _filled_in(self) -> list[str]:
        return [each.name for each in RECIPE_FIELDS if self._choices.form[each.name]]

    def _inspect(self, form: Form, loader: str | None = None) -> Inspection:
        return self._lookups.inspect(form, self._visitor, loader)

    def _change(self, values: dict[str, str]) -> None:
        self._choices.form = self._choices.form.changed(values)
