"""How receipts of hubconv 0.1.0 are read and matched. Nothing that goes into their hash may change."""

import hashlib
import json
from collections.abc import Mapping

from hubconv_core.formats import json_file
from hubconv_core.plan import Output, PlannedFile
from hubconv_core.receipt.fingerprint import digest_of
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import BF16, MXFP8, NVFP4
from hubconv_core.tables.targets import TARGETS

# The built-in families' hashes at that release. A later change to their rules shows in the headers.
_FAMILY_HASHES = {
    "bert": "187b17a6d847883380b37686b8cbe1e9607ea93a8b05ddf8c440e4a6418677ad",
    "flux-2": "c8b162cc48edd7f4ae91c73d6bf6079af8316682d44ee8442bd24874a5407d3a",
    "flux": "e7cb58df25fa54053c3ec15a41c38d6d9a6c23fa922ba42b8ea76d8f37b2ba52",
    "generic-transformers": "99be9ceb2d954b56578840a195250ac2dc4331565e29ba7b193a11ba83ea961e",
    "generic": "f5e4e94e7e1e994de7053cb1823fa514f98e4f72e70705138be6b6db1031027e",
    "gpt2": "13b8c9974907ffcf4bc92b58735ea9f5f1487b8277dab87377faa04bd9f64919",
    "hunyuan-video": "fcfc107da4a06e2bc879db8f9e0aa414bdf8b253d1f4b93677ef6d34d694469b",
    "joyai-image": "df84b1ef635100cbad3408351304b7ab5944fc929bb771319801d51f11d9db44",
    "llm": "5af8831faa79ecaa255d1cc52ddb4b5246cd6c32475592c36034ee07eb6b648a",
    "ltx-2": "b9e147d2d825ce3da3019ae10cab49b39de618000d25a367d02eff79c6fa03f3",
    "ltx-video": "149da8e3604acf7ad85d285cba2c4397ffc594fe2a590ea2a883c478e9db21fc",
    "mixtral": "5549c021327525fa412f61325da61b79ef0ff8688faf8894af65958d6a6135db",
    "qwen-image": "48c7153243d6f0f0e5f754c639e4046bacd1c40298e43de1a6a5944f1349d986",
    "sd3": "3e3b5bfd267aa2d76bdcbc46b6d325d20d12038affe98d43ddbc4090beb9fd89",
    "sdxl": "dc8771551cdf9c42c0009a98a9de0deef5d18778e32e37a6f290b55eef3f34d0",
    "t5": "4687cf80d3c111d4af56413e1637d25a66ffc52d853a71aab9afdd2d3305accf",
    "vit": "e266785c2f0ed8f9e0bdccb301733f9443bab0f56a8f7c83d058eee80e87e0ac",
    "wan": "a95e1217b426692ad640a285f458bce2c1b2f726b1a7b2a6cb37b0d9547f350a",
    "whisper": "08ab2a819e4bd9a6cceaa922c26ee1a16c4736e73b08b673a9065de6e62f5819",
    "z-image": "5d6141861b00e136404dba53e0ec3a38ca9cdef2905545124e9f22c48d18b9c2",
}
# It had no table of names for these, so a GGUF for diffusers kept the source's, which diffusers converts.
_TITLES_WITHOUT_TABLES = ("Flux 2", "Stable Diffusion UNet (SDXL, SD 1 and 2)", "unknown model")


def kept_the_sources_names(record: OutputRecord) -> bool:
    """Tells whether a GGUF for diffusers is one that that release left under the source's tensor names."""
    return not record.hints.had_name_table and record.hints.family in _TITLES_WITHOUT_TABLES


def inputs_as_first_released(record: OutputRecord, output: Output, hashes: Mapping[str, str]) -> str | None:
    """Gives what that release stored as `inputs`: a hash of the options, the headers and the source's files.

    `hashes` are the Hub's, by path. Every encoder was then at its first revision.
    """
    others = [(record.base, 1.0)] if record.base else []
    others += [(lora.source, lora.strength) for lora in record.loras]
    if not hashes or not all(other.commit for other, _ in others):
        return None
    # That release could not be told a LoRA's component, so its output may have it in another.
    if any(lora.component for lora in record.loras):
        return None
    output = output.bare()
    options = record.model_dump(include={"options"}, exclude_defaults=True)["options"]
    options.pop("family_rules", None)
    # That release always wrote weights only. Whether this plan does shows in its config.json.
    options.pop("weights_only", None)
    if (family := options.pop("family", None)) in _FAMILY_HASHES:
        options["family_sha256"] = _FAMILY_HASHES[family]
    source = record.source
    recipe = {
        "target": output.target,
        "loader": output.loader,
        "options": options,
        "weights": sorted(file.path for file in output.files if file.part),
        "selection": [source.name, source.file, source.component],
        "others": [[other.name, other.commit, other.file, other.component, share] for other, share in others],
    }
    heads = [hashlib.sha256(_head_then(file, output)).hexdigest() for file in output.files]
    blobs = {extent.blob for item in output.items for extent in item.tensor.planned_reads()}
    return digest_of([recipe, heads, {blob.name: hashes.get(blob.name) for blob in blobs}])


def config_as_first_released(output: Output) -> str | None:
    """Gives the SHA-256 of the config.json that that release wrote, if it differs and is just as good."""
    for file in output.files:
        if file.path == "config.json" and (head := _head_then(file, output)) != file.head:
            return hashlib.sha256(head).hexdigest()
    return None


def _head_then(file: PlannedFile, output: Output) -> bytes:
    """Gives a file's head without the setting that makes transformers expand weights on load.

    That release lacked it. Its language models generate text all the same, so they need no new conversion.
    """
    generates_text = output.hints.class_name.endswith("ForCausalLM") and not output.hints.sentence_class
    head = bytes(file.head)
    if not generates_text or file.path != "config.json" or not head:
        return head
    config = json.loads(head)
    if not isinstance(config.get("quantization_config"), dict):
        return head
    config["quantization_config"].pop("dequantize", None)
    if TARGETS[output.target].scheme in (NVFP4, MXFP8):
        # It always asked for bf16 with these, in the config's first key.
        config = {"dtype": None, **config} | {"dtype": BF16.torch_name}
    return json_file.dump(config)


def excluded_by(record: OutputRecord) -> tuple[str, ...]:
    """Gives the globs for the source's tensors that an output was made without."""
    is_gguf = TARGETS[record.target].container is Container.GGUF
    # That release left Qwen's layers for multi-token prediction out of a GGUF.
    return (*record.options.exclude, *(["mtp.*"] if record.is_of_first_release and is_gguf else []))
