"""The card's snippets for transformers and sentence-transformers."""

import posixpath
from dataclasses import dataclass

from hubconv_core.loaders.snippets import (
    Location,
    class_name,
    literal,
    model_id_line,
    python_block,
    subfolder_argument,
)
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.targets import TARGETS

_TOKENIZER = frozenset(("tokenizer_config.json", "tokenizer.json"))
_PROCESSOR = frozenset(("preprocessor_config.json", "processor_config.json"))
_CHAT_TEMPLATE = frozenset(("chat_template.jinja", "chat_template.json"))
_AUDIO = "audio = np.zeros(16_000, np.float32)  # your recording, at 16 kHz"
_FROM_AUDIO = 'inputs = processor(audio, sampling_rate=16_000, return_tensors="pt").to(model.dtype)'
_IMAGE = 'image = Image.new("RGB", (224, 224), "red")  # your picture'
_FROM_IMAGE = 'inputs = processor(images=image, return_tensors="pt").to(model.dtype)'
_GENERATE = (
    "print(processor.decode(model.generate(**inputs, max_new_tokens=30)[0], skip_special_tokens=True))"
)
_LABEL = "print(model.config.id2label[model(**inputs).logits.argmax().item()])"


@dataclass(frozen=True)
class _Job:
    """Code that does a task with the loaded `model` and a `processor`."""

    processor_class: str
    # The output must have one file of each of these sets.
    needs: tuple[frozenset[str], ...]
    lines: tuple[str, ...]
    imports: tuple[str, ...] = ()


def _text_job(text: str, last_line: str) -> _Job:
    first_line = f'inputs = processor({literal(text)}, return_tensors="pt", return_token_type_ids=False)'
    return _Job("AutoTokenizer", (_TOKENIZER,), (first_line, last_line))


def _audio_job(last_line: str) -> _Job:
    return _Job("AutoProcessor", (_PROCESSOR,), (_AUDIO, _FROM_AUDIO, last_line), ("import numpy as np",))


def _image_job(last_line: str) -> _Job:
    return _Job(
        "AutoImageProcessor", (_PROCESSOR,), (_IMAGE, _FROM_IMAGE, last_line), ("from PIL import Image",)
    )


_JOBS = {
    "text-generation": _text_job("The capital of France is", _GENERATE),
    "text-to-text": _text_job("Translate English to German: The house is small.", _GENERATE),
    "text-classification": _text_job("What a fine day.", _LABEL),
    "transcription": _audio_job(_GENERATE),
    "ctc": _audio_job("print(processor.batch_decode(model(**inputs).logits.argmax(-1)))"),
    "image-classification": _image_job(_LABEL),
    "image-features": _image_job("features = model(**inputs).last_hidden_state"),
    "image-chat": _Job(
        "AutoProcessor",
        (_PROCESSOR, _CHAT_TEMPLATE),
        (
            _IMAGE,
            'question = [{"type": "image", "image": image}, {"type": "text", "text": "What color is this?"}]',
            "inputs = processor.apply_chat_template(",
            '    [{"role": "user", "content": question}],',
            '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
            ").to(model.dtype)",
            _GENERATE,
        ),
        ("from PIL import Image",),
    ),
}
_SENTENCES = '["The ferry was late.", "The boat did not arrive on time."]'
_SENTENCE_JOBS = {
    "SentenceTransformer": f"embeddings = model.encode({_SENTENCES})",
    "SparseEncoder": f"embeddings = model.encode({_SENTENCES})",
    "CrossEncoder": 'scores = model.predict([("Was the ferry late?", "The boat did not arrive on time.")])',
}


def transformers_usage(record: OutputRecord, location: Location, *, is_scaled: bool) -> str:
    remarks = []
    if is_scaled:
        remarks.append(
            "Install `compressed-tensors` beside `transformers`. It expands the weights, so they save "
            "disk and no memory."
        )
    elif TARGETS[record.target].quantizes:
        remarks.append("transformers upcasts these weights on load, so they save disk and no memory.")
    if record.hints.custom_code:
        remarks.append(
            "The repo has model code of its own. Read it before you pass `trust_remote_code=True`."
        )
    folder = join(location.folder, record.folder)
    if record.hints.sentence_class in _SENTENCE_JOBS:
        return "\n\n".join([*remarks, _sentence_snippet(record.hints.sentence_class, location, folder)])
    name = class_name(record)
    lines = [
        f"from transformers import {name}",
        "",
        model_id_line(location),
        f"model = {name}.from_pretrained(model_id{subfolder_argument(folder)})",
    ]
    return "\n\n".join([*remarks, python_block(lines), *_job_snippets(record, folder)])


def _sentence_snippet(name: str, location: Location, folder: str) -> str:
    imports = [f"from sentence_transformers import {name}"]
    path = "model_id"
    # The library reads no folder of a repo, so that folder is downloaded first.
    if folder and location.repo:
        imports.insert(0, "from huggingface_hub import snapshot_download")
        path = f"snapshot_download(model_id, allow_patterns={literal(f'{folder}/*')})"
    if folder:
        path += f" + {literal(f'/{folder}')}"
    return python_block(
        [*imports, "", model_id_line(location), f"model = {name}({path})", _SENTENCE_JOBS[name]]
    )


def _job_snippets(record: OutputRecord, folder: str) -> list[str]:
    job = _JOBS.get(record.hints.task)
    names = {posixpath.basename(file.path) for file in record.files}
    if not job or record.hints.custom_code or not all(names & one_of for one_of in job.needs):
        return []
    lines = [
        *job.imports,
        f"from transformers import {job.processor_class}",
        "",
        f"processor = {job.processor_class}.from_pretrained(model_id{subfolder_argument(folder)})",
        *job.lines,
    ]
    return ["Then, for example:", python_block(lines)]
