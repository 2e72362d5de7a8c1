"""`safetensors` and `comfy`: the tensors that the transforms give, in their own dtypes."""

from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.targets.job import Job
from hubconv_core.targets.packaging import Encoding, package


def plan(job: Job) -> Output:
    def encode(part: Part) -> Encoding:
        return Encoding([Item(tensor, kept="copied") for tensor, _ in job.tensors(part)])

    return package(job, encode, "every tensor in its own dtype", all_parts=True)
