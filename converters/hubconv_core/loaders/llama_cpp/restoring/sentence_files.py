"""The files with which sentence-transformers embeds as a GGUF's pooling and Dense layers do."""

from collections.abc import Iterator
from dataclasses import replace

from gguf import Keys

from hubconv_core.formats import json_file
from hubconv_core.loaders.llama_cpp.sentence_layers import POOLING_MODES
from hubconv_core.loaders.llama_cpp.stated import StoredModel
from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import Part
from hubconv_core.source.sentence_models import MODULES_FILE
from hubconv_core.tensor import Checkpoint
from hubconv_core.tensor_views import by_new_name

_POOLING_FOLDER = "1_Pooling"


def sentence_files(stored: StoredModel, model: Part) -> dict[str, bytes]:
    """Gives nothing for a model that is not for embedding."""
    modes = [
        name for name, number in POOLING_MODES.items() if number == stored.keys.get(Keys.LLM.POOLING_TYPE)
    ]
    if not modes:
        return {}
    dense = list(dense_parts(stored, model))
    folders = ["", _POOLING_FOLDER, *(part.folder for part in dense), f"{2 + len(dense)}_Normalize"]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": folder,
            "type": f"sentence_transformers.models.{folder.partition('_')[2] or 'Transformer'}",
        }
        for number, folder in enumerate(folders)
    ]
    pooling = {"word_embedding_dimension": stored.get(Keys.LLM.EMBEDDING_LENGTH), "pooling_mode": modes[0]}
    return {
        MODULES_FILE: json_file.dump(modules),
        f"{_POOLING_FOLDER}/config.json": json_file.dump(pooling),
        **{f"{part.folder}/config.json": json_file.dump(part.config) for part in dense},
    }


def dense_parts(stored: StoredModel, model: Part) -> Iterator[Part]:
    for number in (2, 3):
        role = f"dense_{number}."
        own = [
            (name.replace(role, "linear."), each)
            for name, each in stored.tensors.items()
            if name.startswith(role)
        ]
        if not own:
            continue
        tensors = by_new_name(own)
        rows, columns = tensors["linear.weight"].shape
        config = {
            "in_features": columns,
            "out_features": rows,
            "bias": "linear.bias" in tensors,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        yield replace(
            model,
            folder=f"{number}_Dense",
            primary=False,
            match=recognise(tensors, config),
            checkpoint=Checkpoint(tensors, model.checkpoint.metadata),
            config=config,
        )
