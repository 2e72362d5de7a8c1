"""Finds what a model class does, among the tasks that a card has a snippet for."""

import transformers
from transformers.models.auto import modeling_auto

from benchmarks.census.tiny_configs import Config

# Each auto class, its task, the input that the snippet gives, and whether it is an encoder-decoder.
_TASKS = (
    ("IMAGE_TEXT_TO_TEXT", "image-chat", "input_ids", False),
    ("SPEECH_SEQ_2_SEQ", "transcription", None, True),
    ("CTC", "ctc", None, False),
    ("SEQ_TO_SEQ_CAUSAL_LM", "text-to-text", "input_ids", True),
    ("CAUSAL_LM", "text-generation", "input_ids", False),
    ("SEQUENCE_CLASSIFICATION", "text-classification", "input_ids", None),
    ("IMAGE_CLASSIFICATION", "image-classification", "pixel_values", False),
    ("IMAGE", "image-features", "pixel_values", False),
)


def task_of(class_name: str, config: Config) -> str:
    for auto_class, task, main_input, has_two_halves in _TASKS:
        listed = getattr(modeling_auto, f"MODEL_FOR_{auto_class}_MAPPING_NAMES").get(config["model_type"], ())
        if class_name not in ([listed] if isinstance(listed, str) else listed):
            continue
        takes_the_input = main_input in (None, getattr(transformers, class_name).main_input_name)
        if takes_the_input and has_two_halves in (None, bool(config.get("is_encoder_decoder"))):
            return task
    return ""
