"""Chooses the weights to convert, in repos that hold several sets."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.models.family import Family
from hubconv_core.models.recognition import Match, recognise, relative_of
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.source.choice import Choice as Choice
from hubconv_core.source.choice import folders_with_weights, is_gguf_component, no_such_component
from hubconv_core.source.components import component_part, components_of
from hubconv_core.source.config_only import config_only_model
from hubconv_core.source.mmproj_files import is_mmproj_name
from hubconv_core.source.model import Model, Part
from hubconv_core.source.root_files import has_quantized_denoiser, stands_for
from hubconv_core.source.side_files import (
    in_duplicate_folder,
    is_export,
    is_pickle,
    licences_of,
    sort_side_files,
)
from hubconv_core.source.surroundings import notes_on_other_weights, tokenizer_at_the_top, under_standard_name
from hubconv_core.source.tree import Tree, join
from hubconv_core.source.weight_sets import STANDARD_STEMS, WeightSet, find_weight_sets, set_name
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import SourceForm
from hubconv_core.units import format_size

# Telling loose files apart takes a header read for each.
MAX_CANDIDATES = 64
_MAX_LISTED = 30
_DENOISER_FOLDER = re.compile(r"(\w+_)?(transformer|unet|dit|prior)(_\d+)?|(high|low)_noise_model", re.I)
# sentence-transformers keeps a model's further layers in numbered folders.
_NUMBERED_FOLDER = re.compile(r"\d+_")
_NOISE_LEVEL = re.compile(r"(high|low)(?=[-_]?noise)", re.IGNORECASE)
_FORMATS = "safetensors, GGUF, PyTorch pickles and PNGs of weights"
_VARIANT_ORDER = {"": 0, "fp32": 1, "bf16": 2, "fp16": 3}


class AmbiguousSource(HubconvError):
    """The source holds several models. `candidates` has the setting that chooses each, and its size."""

    def __init__(
        self, name: str, candidates: dict[Setting, int], problem: str = "holds several models"
    ) -> None:
        lines = [Phrase("{}  ({})", setting, format_size(size)) for setting, size in candidates.items()]
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [Phrase("and {} more", len(lines) - _MAX_LISTED)]
        heading = Phrase("Choose one with --file or --component:")
        super().__init__(f"{name} {problem}.", Phrase.joining("\n  ", [heading, *lines]))
        self.source = name
        self.candidates = candidates


def select_model(tree: Tree, name: str, choice: Choice) -> Model:
    choice = choice.spelled_as_in(tree)
    tree = _without_earlier_outputs(tree, choice)
    if choice.allows_config_only and (model := config_only_model(tree, name, choice.component or "")):
        return model
    return _Selection(tree, name, choice).model()


def _without_earlier_outputs(tree: Tree, choice: Choice) -> Tree:
    """Folders with a receipt of their own are conversions of the model, and no part of it."""
    chosen = f"{choice.file or choice.component}/"
    receipts = [path.removesuffix("hubconv.json") for path in tree.files if path.endswith("/hubconv.json")]
    outputs = tuple(folder for folder in receipts if not chosen.startswith(folder))
    files = {path: blob for path, blob in tree.files.items() if not path.startswith(outputs)}
    return Tree(files, tree.withheld) if any(map(set_name, files)) else tree


def select_adapter(tree: Tree, name: str, choice: Choice) -> WeightSet:
    return _Selection(tree, name, choice.spelled_as_in(tree)).adapter()


class _Selection:
    def __init__(self, tree: Tree, name: str, choice: Choice) -> None:
        self.tree = tree
        self.name = name
        self.choice = choice
        self.sets = find_weight_sets(tree)
        if not choice.allows_pickles:
            self.sets = [weights for weights in self.sets if weights.container is not Container.PICKLE]
        self._all_sets = self.sets

    def model(self) -> Model:
        component = self.choice.component
        if component and is_gguf_component(component, self.tree):
            whole = self._from_file(self.choice.file) if self.choice.file else self._from_folder("")
            return replace(whole, chosen_gguf_component=component)
        if self.choice.file:
            model = self._from_file(self.choice.file)
            return self._one_component(model, component, []) if component else model
        if not component:
            return self._from_folder("")
        folders = folders_with_weights(self.tree)
        if component in folders:
            return self._from_folder(component)
        try:
            model = self._from_folder("")
        except AmbiguousSource as ambiguity:
            if any(setting.option == "file" for setting in ambiguity.candidates):
                raise
            raise no_such_component(component, folders) from None
        return self._one_component(model, component, folders)

    def _one_component(self, model: Model, name: str, folders: Sequence[str]) -> Model:
        """Narrows an all-in-one checkpoint to one component. `folders` are the source's other choices."""
        whole, *further = model.primary_parts
        components = [] if further else components_of(whole)
        for component in components:
            if name in component.names:
                part = component_part(whole, component, self.choice.family)
                return replace(model, parts=(part,), side_files=licences_of(model.side_files))
        raise no_such_component(name, [*(each.name for each in components), *folders])

    def _from_folder(self, base: str) -> Model:
        prefix = self._narrow_to(base)
        if join(base, "model_index.json") in self.tree.files:
            return self._from_pipeline(base)
        if len(self.sets) == 1:
            self.sets = [under_standard_name(self.sets[0])]
        standard = self._standard_sets()
        main = standard.get(base)
        if not main or not main.config:
            main = next((each for each in self.sets if each.folder == base and each.is_adapter), None)
        if not main:
            return self._from_loose_files(base)
        relative = relative_of(main.config)
        named = relative.further_folders if relative else ()
        below = {folder.removeprefix(prefix): each for folder, each in standard.items() if folder != base}
        layers = [w for folder, w in below.items() if folder in named or _NUMBERED_FOLDER.match(folder)]
        return self._assemble([main], layers, base, base)

    def adapter(self) -> WeightSet:
        if self.choice.file:
            return self._set_of_file(self.choice.file)
        base = self.choice.component or ""
        self._narrow_to(base)
        sets = [weights for weights in self.sets if weights.folder == base] or self.sets
        if len(sets) > 1:
            raise AmbiguousSource(self.name, _options(sets))
        return sets[0]

    def _narrow_to(self, base: str) -> str:
        """Keeps the sets below that folder, in the best format that it has. Returns its prefix."""
        prefix = f"{base}/" if base else ""
        sets = [
            weights
            for weights in self.sets
            if weights.label.startswith(prefix)
            and not in_duplicate_folder(weights.label.removeprefix(prefix))
        ]
        self.sets = _in_best_container(sets)
        if len(self.sets) > 1 and self.sets[0].container is Container.GGUF:
            raise AmbiguousSource(self.name, _options(self.sets))
        if not self.sets:
            raise self._no_weights(prefix)
        return prefix

    def _from_file(self, path: str) -> Model:
        weights = under_standard_name(self._set_of_file(path))
        if weights.config:
            return self._assemble([weights], [], weights.folder, weights.folder)
        return self._assemble([weights], [], "", None)

    def _set_of_file(self, path: str) -> WeightSet:
        weights = next((w for w in self.sets if path == w.index or path in w.files), None)
        weights = weights or next((w for w in self.sets if w.index and path in w.paths), None)
        if weights:
            return weights
        if path in self.tree.files and is_pickle(path):
            raise self._no_weights(path)
        problem = "is not a weights file" if path in self.tree.files else f"is not in {self.name}"
        labels = some_of((w.label for w in self.sets if w.container is not Container.PNG), 10)
        remedy = f"Choose among: {labels}." if labels else f"hubconv reads {_FORMATS}."
        raise HubconvError(f"{path} {problem}.", remedy)

    def _from_pipeline(self, base: str) -> Model:
        index = json_file.read_object(self.tree.files[join(base, "model_index.json")])
        folders = [join(base, key) for key, value in index.items() if _names_a_component(key, value)]
        present = {posixpath.dirname(path) for path in self.tree.files}
        if missing := [folder for folder in folders if folder not in present]:
            raise HubconvError(
                f"model_index.json lists {some_of(missing)}, which {self.name} lacks.",
                Phrase("Fetch the whole pipeline, or convert one part with --component."),
            )
        standard = self._standard_sets()
        components = [standard[folder] for folder in folders if folder in standard]
        denoisers = [weights for weights in components if self._is_denoiser(weights)]
        preferred = self.choice.prefers
        passed_over: list[WeightSet] = []
        if preferred is not SourceForm.PIPELINE:
            in_root = self._denoisers_among([w for w in self.sets if w.folder == base])
            passed_over = [weights for weights in in_root if not stands_for(weights, denoisers)]
            singles = _unquantized([weights for weights in in_root if weights not in passed_over])
            if len(singles) > 1:
                whole = {Setting("for", "diffusers"): sum(weights.size for weights in components)}
                raise AmbiguousSource(self.name, _options(singles + denoisers) | whole)
            if singles and preferred is SourceForm.SINGLE_FILE:
                return self._assemble(singles, [], base, None)
        if not denoisers:
            raise HubconvError(
                f"{self.name} has no denoiser with weights.", Phrase("Name a part with --component.")
            )
        companions = [weights for weights in components if weights not in denoisers]
        model = self._assemble(denoisers, companions, base, base)
        if passed_over and preferred is SourceForm.SINGLE_FILE:
            note = (
                "The pipeline's own denoiser was used, since these are quantized or are other models: "
                f"{some_of(weights.label for weights in passed_over)}."
            )
            model = replace(model, notes=(*model.notes, note))
        return replace(model, pipeline_class=str(index.get("_class_name"))[:200])

    def _from_loose_files(self, base: str) -> Model:
        standard = self._standard_sets()
        sets = [w for w in self.sets if w.stem not in STANDARD_STEMS or w is standard[w.folder]]
        chosen = sets if len(sets) == 1 else _unquantized(self._denoisers_among(sets))
        if not chosen or (len(chosen) > 1 and not _work_together(chosen)):
            raise AmbiguousSource(self.name, _options(chosen or sets))
        folders = {weights.folder for weights in chosen}
        companions = [
            weights
            for weights in sets
            if weights not in chosen
            and (weights.container is Container.SAFETENSORS or weights.config)
            and not self._is_denoiser(weights)
            and (weights.folder not in folders or weights.folder == base)
        ]
        # A component of a loose layout keeps its folder, where the model's own code looks for it.
        return self._assemble(chosen, companions, "", base)

    def _standard_sets(self) -> dict[str, WeightSet]:
        """Gives each folder's `model.safetensors` or the like, in its most precise variant."""
        best: dict[str, WeightSet] = {}
        for weights in sorted(self.sets, key=lambda w: _VARIANT_ORDER.get(w.variant, len(_VARIANT_ORDER))):
            if weights.stem in STANDARD_STEMS:
                best.setdefault(weights.folder, weights)
        return best

    def _is_denoiser(self, weights: WeightSet) -> bool:
        if _DENOISER_FOLDER.fullmatch(posixpath.basename(weights.folder)):
            return True
        if weights.config and weights.folder:
            class_name = str(weights.config.get("_class_name"))
            return bool(re.search(r"Transformer|UNet|DiT", class_name))
        return _match(weights).is_denoiser or _match(weights, self.choice.family).is_denoiser

    def _denoisers_among(self, sets: Sequence[WeightSet]) -> list[WeightSet]:
        if len(sets) > MAX_CANDIDATES:
            raise AmbiguousSource(self.name, _options(sets))
        return [weights for weights in sets if self._is_denoiser(weights)]

    def _assemble(
        self,
        primary: Sequence[WeightSet],
        companions: Sequence[WeightSet],
        base: str,
        side_folder: str | None,
    ) -> Model:
        """Makes the model from the chosen sets.

        `base` becomes the output's root. Side files come from `side_folder`, licences from the top.
        """
        parts = tuple(
            Part(
                weights=weights,
                folder=weights.folder.removeprefix(base).lstrip("/"),
                match=_match(weights, self.choice.family if weights in primary else None),
                primary=weights in primary,
                checkpoint=weights.checkpoint,
                config=weights.config,
            )
            for weights in (*primary, *companions)
        )
        prefix = f"{side_folder}/" if side_folder else ""
        beside = side_folder is not None
        paths = [path for path in self.tree.files if beside and path.startswith(prefix)]
        carried, left_out = sort_side_files(self.tree, paths, base, (*primary, *companions))
        notes = tuple(
            f"{path} was left out: {reason}."
            for path, reason in sorted(self.tree.withheld.items())
            if beside and path.startswith(prefix)
        )
        if parts[0].is_transformers and beside:
            notes += tuple(notes_on_other_weights(primary[0], self._all_sets, left_out))
            carried |= tokenizer_at_the_top(self.tree, carried) if base else {}
        return Model(self.name, parts, carried, left_out, notes)

    def _no_weights(self, prefix: str) -> HubconvError:
        elsewhere = _in_best_container(self._all_sets)
        if elsewhere and not is_pickle(prefix):
            return AmbiguousSource(self.name, _options(elsewhere), "has weights only in other folders")
        pickles = [path for path in self.tree.files if path.startswith(prefix) and is_pickle(path)]
        if pickles:
            return HubconvError(
                f"{self.name} has these weights only as PyTorch pickles ({some_of(pickles)}), which this "
                "server refuses.",
                "Convert them with hubconv on your own machine.",
            )
        if exports := list(filter(is_export, self.tree.files)):
            return HubconvError(
                f"{self.name} has its weights only in a form that hubconv does not read "
                f"({some_of(exports)}).",
                f"Convert the model that they were exported from; hubconv reads {_FORMATS}.",
            )
        return HubconvError(
            f"{self.name} has no weights.", f"Check that it is the model's folder; hubconv reads {_FORMATS}."
        )


def _unquantized(denoisers: list[WeightSet]) -> list[WeightSet]:
    """Keeps those in full precision, or the first if there are none."""
    return [weights for weights in denoisers if not has_quantized_denoiser(weights)] or denoisers[:1]


def _in_best_container(sets: Sequence[WeightSet]) -> list[WeightSet]:
    """Keeps the safetensors if there are any, and otherwise the pictures, the pickles or the GGUF files."""

    def all_in(container: Container) -> list[WeightSet]:
        return [weights for weights in sets if weights.container is container]

    pickles = [weights for weights in all_in(Container.PICKLE) if is_pickle(weights.label)]
    if safe := all_in(Container.SAFETENSORS):
        # One component of a pipeline may exist only as a pickle.
        covered = {weights.folder for weights in safe if weights.stem in STANDARD_STEMS}
        return safe + [weights for weights in pickles if weights.folder not in covered and weights.config]
    # A repo is full of pictures. Those with a manifest, or the standard name, are weights.
    pictures = [each for each in all_in(Container.PNG) if len(each.paths) > 1 or each.name == "model"]
    # An mmproj goes with a language model, and is no choice beside it.
    models = [each for each in all_in(Container.GGUF) if not is_mmproj_name(each.label)]
    return pictures or pickles or models or all_in(Container.GGUF)


def _names_a_component(key: str, value: object) -> bool:
    """Tells whether an entry of model_index.json is a library and a class, and not a setting or null."""
    if key.startswith("_") or not isinstance(value, list) or len(value) < 2:
        return False
    return isinstance(value[0], str) and isinstance(value[1], str)


def _match(weights: WeightSet, family: Family | None = None) -> Match:
    return recognise(weights.checkpoint.tensors, weights.config, family)


def _work_together(denoisers: Sequence[WeightSet]) -> bool:
    """Tells whether these are the stages of one model, and not alternatives."""
    stages = {_NOISE_LEVEL.sub("", join(weights.folder, weights.name)) for weights in denoisers}
    numbered = {re.sub(r"_\d+$", "", weights.folder) for weights in denoisers}
    own_folders = len({weights.folder for weights in denoisers}) == len(denoisers)
    is_stage_folder = _DENOISER_FOLDER.fullmatch(posixpath.basename(denoisers[0].folder))
    return len(stages) == 1 or bool(own_folders and len(numbered) == 1 and is_stage_folder)


def _options(sets: Iterable[WeightSet]) -> dict[Setting, int]:
    return {_setting_for(weights): weights.size for weights in sets}


def _setting_for(weights: WeightSet) -> Setting:
    if weights.folder and (weights.name in STANDARD_STEMS or weights.is_adapter):
        return Setting("component", weights.folder)
    return Setting("file", weights.label)
