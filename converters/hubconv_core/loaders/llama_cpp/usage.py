"""The card's commands for llama.cpp and Ollama, and what it says about prompts."""

import json
import posixpath
import re
from collections.abc import Iterator

from hubconv_core import markdown
from hubconv_core.hints import Hints, Use
from hubconv_core.loaders.snippets import Location, fetching, shell
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.prompt_formats import PROMPT_FORMATS

_COMPANION_FLAGS = {"mmproj": "--mmproj", "vocoder": "--model-vocoder", "tokenizer": "--tts-speaker-file"}
_SPEAKING_COMPONENTS = {"vocoder", "tokenizer"}
_SENTENCE = "The ferry was late."
# Each program with its arguments, but for the model's.
_COMMANDS: dict[str, list[list[str]]] = {
    Use.CHAT: [["llama-cli"], ["llama-server"]],
    Use.COMPLETION: [["llama-completion", "-p", "The capital of France is", "-n", "32"], ["llama-server"]],
    Use.TEXT_TO_TEXT: [["llama-completion", "-p", f"translate English to German: {_SENTENCE}", "-n", "32"]],
    Use.EMBEDDING: [["llama-embedding", "-p", _SENTENCE], ["llama-server", "--embeddings"]],
    Use.TOKEN_EMBEDDING: [["llama-embedding", "--pooling", "mean", "-p", _SENTENCE]],
    Use.RERANKING: [["llama-server", "--reranking"]],
}
_OLLAMA_VERBS: dict[str, str] = {Use.CHAT: "run", Use.COMPLETION: "run", Use.EMBEDDING: "pull"}
_RERANKING_REQUEST = {"query": "Was the ferry late?", "documents": [_SENTENCE, "Pandas eat bamboo."]}
_REMARKS: dict[str, str] = {
    Use.COMPLETION: "It has no chat template, so it continues a text and holds no conversation.",
    Use.TEXT_TO_TEXT: "Do not use `llama-server`, which skips this model's encoder and answers nonsense.",
    Use.TOKEN_EMBEDDING: "The model states no pooling, so `--pooling` chooses one.",
}


def llama_cpp_usage(record: OutputRecord, location: Location) -> str:
    hints = record.hints
    if hints.use == Use.PROJECTOR or hints.components == ("mmproj",):
        advice = (
            "This is the projector alone. Give it to llama.cpp with `--mmproj`, beside the language model."
        )
        return "\n\n".join([*([fetching(record, location, ".")] if location.repo else []), advice])
    if not _SPEAKING_COMPONENTS.isdisjoint(hints.components):
        return _audio_usage(record, location)
    # Receipts of hubconv 0.1.0 do not say.
    use = hints.use if hints.use in _COMMANDS else Use.CHAT
    sections = [*_in_llama_cpp(record, location, use), *_in_ollama(record, location, use), *_prompting(hints)]
    return "\n\n".join(sections)


def steps_in_apps(record: OutputRecord, location: Location) -> dict[str, str]:
    """Gives the first steps in each app, the easiest first. It is empty if only llama.cpp runs the model."""
    use = record.hints.use
    if use not in _OLLAMA_VERBS or not _SPEAKING_COMPONENTS.isdisjoint(record.hints.components):
        return {}
    steps = {
        "Ollama": _in_ollama(record, location, use),
        "LM Studio": _in_lm_studio(record, location),
        "llama.cpp": _in_llama_cpp(record, location, use),
    }
    return {app: "\n\n".join(sections) for app, sections in steps.items()}


def _in_lm_studio(record: OutputRecord, location: Location) -> Iterator[str]:
    first, *further = record.main_files
    if location.repo and not location.folder:
        yield f"Search for {markdown.code(location.repo)}, and download {markdown.code(first.path)}."
    elif further or record.projector:
        yield "Put the files together in a new folder, such as `~/.lmstudio/models/mine/model`."
    else:
        yield shell(["lms", "import", f"./{join(location.folder, first.path)}"])


def _in_llama_cpp(record: OutputRecord, location: Location, use: str) -> Iterator[str]:
    hints = record.hints
    # llama.cpp finds a file's further shards from the first.
    path = join(location.folder, record.main_files[0].path)
    model = ["--hf-repo", location.repo, "--hf-file", path] if location.repo else ["-m", path]
    # It would otherwise set memory aside for the model's whole context.
    if hints.cache_bytes and hints.cache_context < hints.context_length:
        model += ["-c", str(hints.cache_context)]
    projector = record.projector
    # From a repo it fetches the projector by itself.
    seeing = ["--mmproj", join(location.folder, projector.path)] if projector and not location.repo else []
    commands = [
        [program, *model, *(seeing if program in ("llama-cli", "llama-server") else []), *arguments]
        for program, *arguments in _COMMANDS[use]
    ]
    yield shell(*commands)
    if use == Use.RERANKING:
        yield "Then, from another terminal:"
        yield shell(["curl", "http://localhost:8080/v1/rerank", "-d", json.dumps(_RERANKING_REQUEST)])
    if projector and use == Use.CHAT:
        yield "To ask about a picture, type `/image picture.png` in `llama-cli`, or use the server's page."
    if use in _REMARKS:
        yield _REMARKS[use]


def _in_ollama(record: OutputRecord, location: Location, use: str) -> Iterator[str]:
    if use not in _OLLAMA_VERBS:
        return
    first, *further = record.main_files
    if further:
        yield "Ollama does not read a split GGUF."
    elif location.repo and not location.folder:
        kind = record.target.partition(":")[2].upper()
        # Several fitted files may be named after one type.
        is_known_by_type = first.path.endswith(f"-{kind}.gguf") and not record.fit
        tag = kind if is_known_by_type else first.path
        yield "Ollama fetches it from the Hub:"
        yield shell(["ollama", _OLLAMA_VERBS[use], f"hf.co/{location.repo}:{tag}"])
    else:
        name = (
            re.sub(r"[^a-z0-9.]+", "-", posixpath.basename(record.source.name).lower()).strip("-.") or "model"
        )
        paths = [join(location.folder, file.path) for file in (first, record.projector) if file]
        yield "For Ollama, save this as `Modelfile` beside it:"
        yield markdown.block("dockerfile", "\n".join(markdown.printable(f"FROM ./{path}") for path in paths))
        yield shell(["ollama", "create", name], *([["ollama", "run", name]] if use != Use.EMBEDDING else []))


def _prompting(hints: Hints) -> Iterator[str]:
    facts = []
    if hints.context_length:
        facts.append(f"Its context length is {hints.context_length:,} tokens.")
    if hints.sampling and hints.use in (Use.CHAT, Use.COMPLETION, Use.TEXT_TO_TEXT):
        settings = markdown.text(", ".join(hints.sampling))
        facts.append(
            f"The file holds the author's sampling settings, which llama.cpp starts with: {settings}."
        )
    if facts:
        yield " ".join(facts)
    if hints.use != Use.CHAT:
        return
    yield "### Prompt format"
    applied = "The file holds the chat template, and llama.cpp applies it."
    if known := PROMPT_FORMATS.get(hints.prompt_format):
        yield f"{applied} It may add a system prompt, and marks the turns in the {known.name} format:"
        yield markdown.block("text", known.example)
        return
    yield applied
    if hints.chat_template:
        lines = hints.chat_template.expandtabs(4).splitlines()
        template = markdown.block("jinja", "\n".join(map(markdown.printable, lines)))
        yield markdown.folded("The chat template", [template])


def _audio_usage(record: OutputRecord, location: Location) -> str:
    firsts: dict[str | None, str] = {}
    for file in record.weight_files:
        firsts.setdefault(file.part, join(location.folder, file.path))
    command = ["llama-liquid-audio-cli"]
    for component, path in zip(record.hints.components, firsts.values(), strict=False):
        command += [_COMPANION_FLAGS.get(component, "-m"), path]
    sections = [fetching(record, location, ".")] if location.repo else []
    sections.append(
        "llama.cpp's LFM2-Audio runner takes a release's four files. `llama-mtmd-cli` needs only the "
        "backbone and `mmproj`, and answers in text."
    )
    return "\n\n".join([*sections, shell(command)])
