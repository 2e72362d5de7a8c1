"""Random LoRAs in the forms that trainers publish."""

import torch
from safetensors.torch import load_file

import hubconv
from tests.support.files import relative_error, save


def noise(*shape):
    return torch.randn(shape) * 0.2


def pair(module, shape, rank=2):
    """Gives kohya's tensors for one layer. Its alpha is three times its rank."""
    outputs, inputs, *kernel = shape
    return {
        f"{module}.lora_up.weight": noise(outputs, rank, *[1] * len(kernel)),
        f"{module}.lora_down.weight": noise(rank, inputs, *kernel),
        f"{module}.alpha": torch.tensor(3.0 * rank),
    }


def change_of(lora, module):
    """Gives what a `pair` adds to its weight, as a matrix."""
    return 3 * lora[f"{module}.lora_up.weight"].flatten(1) @ lora[f"{module}.lora_down.weight"].flatten(1)


def kohya(prefix, name):
    return f"{prefix}_{name.removesuffix('.weight').replace('.', '_')}"


def baked(source, lora, ending="", **options):
    """Gives the tensors of the one file that results. `ending` follows the LoRA's path, as in `:0.5`."""
    path = f"{save('style.safetensors', lora)}{ending}"
    hubconv.convert(source, "fp32", lora=path, output="baked.safetensors", overwrite=True, **options)
    return load_file("baked.safetensors")


def assert_close(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    errors = {name: relative_error(found[name], tensor) for name, tensor in expected.items() if tensor.any()}
    assert not [name for name, error in errors.items() if not error < 1e-5]
