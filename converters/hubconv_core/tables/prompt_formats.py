"""Well-known prompt formats. A chat template is a stranger's code, so it is only searched, and never run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptFormat:
    name: str
    # A template has this format if it holds all of these.
    markers: tuple[str, ...]
    # One turn, up to where the model answers.
    example: str


# The first that matches wins.
_FORMATS = (
    PromptFormat(
        "Phi-4",
        ("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
        "<|im_start|>user<|im_sep|>{prompt}<|im_end|><|im_start|>assistant<|im_sep|>",
    ),
    PromptFormat(
        "ChatML",
        ("<|im_start|>", "<|im_end|>"),
        "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant",
    ),
    PromptFormat(
        "Llama 3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|start_header_id|>user<|end_header_id|>\n\n{prompt}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>",
    ),
    PromptFormat(
        "Llama 4",
        ("<|header_start|>", "<|header_end|>", "<|eot|>"),
        "<|header_start|>user<|header_end|>\n\n{prompt}<|eot|><|header_start|>assistant<|header_end|>",
    ),
    PromptFormat(
        "Gemma",
        ("<start_of_turn>", "<end_of_turn>"),
        "<start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model",
    ),
    PromptFormat("Gemma 4", ("<|turn>", "<turn|>"), "<|turn>user\n{prompt}<turn|>\n<|turn>model"),
    PromptFormat(
        "Harmony",
        ("<|start|>", "<|message|>", "<|channel|>", "<|end|>"),
        "<|start|>user<|message|>{prompt}<|end|><|start|>assistant",
    ),
    PromptFormat(
        "Granite",
        ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
        "<|start_of_role|>user<|end_of_role|>{prompt}<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>",
    ),
    PromptFormat(
        "Command R",
        ("<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>", "<|CHATBOT_TOKEN|>"),
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{prompt}<|END_OF_TURN_TOKEN|>"
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    ),
    # Its bars are the full-width ones.
    PromptFormat(
        "DeepSeek",
        ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"),
        "<\uff5cUser\uff5c>{prompt}<\uff5cAssistant\uff5c>",
    ),
    PromptFormat(
        "GLM", ("[gMASK]", "<|user|>", "<|assistant|>"), "[gMASK]<sop><|user|>\n{prompt}<|assistant|>"
    ),
    PromptFormat("Phi-3", ("<|assistant|>", "<|end|>"), "<|user|>\n{prompt}<|end|>\n<|assistant|>"),
    PromptFormat("Mistral", ("[SYSTEM_PROMPT]", "[INST]", "[/INST]"), "[INST]{prompt}[/INST]"),
    PromptFormat("Llama 2", ("[INST] ", " [/INST]"), "[INST] {prompt} [/INST]"),
)
PROMPT_FORMATS = {each.name: each for each in _FORMATS}


def prompt_format_of(template: str) -> PromptFormat | None:
    return next((each for each in _FORMATS if all(marker in template for marker in each.markers)), None)
