"""`fp8` and `fp8-e5m2`: Linear weights only, with scales exactly where the loader applies them."""

from hubconv_core.encoders import E4M3, E5M2, ComfyFp8, Encoder, RowScaledFp8, UnscaledFp8
from hubconv_core.errors import HubconvError
from hubconv_core.plan import Output
from hubconv_core.source.model import Part
from hubconv_core.targets.compressed_tensors import quantization_config, vllm_notes
from hubconv_core.targets.job import Job
from hubconv_core.targets.linear import quantize_linears
from hubconv_core.targets.packaging import Encoding, package


def plan(job: Job) -> Output:
    fp8 = E5M2 if job.target.name == "fp8-e5m2" else E4M3
    encoder: Encoder
    if job.loader == "transformers":
        if job.recipe.file_name:
            raise HubconvError(
                "transformers applies fp8 scales only when config.json says so, and computes garbage from "
                "the weights file alone. Give a folder to --output."
            )
        encoder, scaling = RowScaledFp8(), "one scale per row (compressed-tensors)"
    elif job.loader == "comfyui":
        encoder, scaling = ComfyFp8(fp8), "one scale per tensor"
    else:
        encoder, scaling = UnscaledFp8(fp8), "no scales"

    def encode(part: Part) -> Encoding:
        items = quantize_linears(job, part, encoder)
        notes = ["The model was not recognised, so generic rules chose the layers."] * part.match.guessed
        if job.loader != "transformers":
            return Encoding(items, notes=notes)
        config = {**part.config, "quantization_config": quantization_config(items, part.match.family)}
        return Encoding(items, config, notes + vllm_notes(items))

    return package(job, encode, f"Linear weights in {fp8.torch_name}, with {scaling}")
