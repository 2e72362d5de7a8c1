"""Builds vLLM's models and loads weights into them on a machine without a GPU.

vLLM's Python code runs as it is. It is told that it has an NVIDIA GPU, its compiled kernels are left out, and
the weights stay on the CPU. So it chooses schemes and fills parameters, and nothing can be computed.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# These hold kernels, or serve only to run a model. Whatever is imported from them is a mock.
_MOCKED = (
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "cuda",
    "cutlass",
    "quack",
    "torchaudio",
    "xgrammar",
)
_KERNEL_LIBRARIES = ("_C", "_moe_C")
# What the compiled library is asked, and the least compute capability for which it says yes.
_KERNEL_QUESTIONS = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "cutlass_group_gemm_supported": 90,
}


class _MockImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_mocked = any(f"{name}.".startswith(f"{each}.") for each in _MOCKED)
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MagicMock(__spec__=spec, __path__=[])

    def exec_module(self, module: ModuleType) -> None:
        """Does nothing, since a mock has no code."""


def start(capability: int) -> None:
    """Makes vLLM see one GPU of that compute capability, such as 90. Call it before anything imports vLLM."""
    os.environ.update(_OFFLINE)
    # transformers asks only once which packages there are, and must not take a mock for one.
    import_module("transformers.processing_utils")
    sys.meta_path.insert(0, _MockImporter())
    for name, least in _KERNEL_QUESTIONS.items():
        setattr(torch.ops._C, name, lambda asked, least=least: asked >= least)
    _pretend_gpu(capability)
    _start_one_worker()
    indexer: Any = import_module("vllm.model_executor.layers.sparse_attn_indexer")
    indexer.has_deep_gemm = lambda: True
    # Some layers look their kernels up as they are built.
    for name in _KERNEL_LIBRARIES:
        setattr(
            torch.ops, name, MagicMock(**{each: getattr(torch.ops._C, each) for each in _KERNEL_QUESTIONS})
        )


def _pretend_gpu(capability: int) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform as Platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

    def attention_backend(selected_backend: object, attn_selector_config: Any, **_: object) -> str:
        # Tiny models have heads that the others refuse.
        if attn_selector_config.use_sparse:
            return str(Backends.FLASHMLA_SPARSE.get_path())
        return str((Backends.TRITON_MLA if attn_selector_config.use_mla else Backends.TRITON_ATTN).get_path())

    answers = {
        "get_device_capability": DeviceCapability(*divmod(capability, 10)),
        "get_device_name": "none",
        "get_device_total_memory": 80 * 2**30,
        "get_vit_attn_backend": Backends.TORCH_SDPA,
        "get_device_communicator_cls": (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        ),
        "get_mla_prefill_backend_cls": MagicMock(),
        "current_device": torch.device("cpu"),
        "device_count": 1,
        "num_compute_units": 128,
        "is_pin_memory_available": False,
        "is_integrated_gpu": False,
        "is_confidential_compute": False,
        "import_kernels": None,
    }
    for name, answer in answers.items():
        setattr(Platform, name, staticmethod(lambda *_, answer=answer, **__: answer))
    Platform.get_attn_backend_cls = staticmethod(attention_backend)
    Platform.device_type = "cpu"
    vllm.platforms._current_platform = Platform()
    for name in ("Stream", "Event", "current_stream"):
        setattr(torch.cuda, name, MagicMock)
    torch.accelerator.current_device_index = lambda: "cpu"  # type: ignore[assignment, return-value]
    torch.accelerator.empty_cache = lambda: None


def _start_one_worker() -> None:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    # vLLM looks at a class in a process of its own, which would have no GPU.
    registry._run_in_subprocess = lambda function: function()
    with set_current_vllm_config(VllmConfig()):
        meeting_place = Path(tempfile.mkdtemp(), "rendezvous").as_uri()
        init_distributed_environment(1, 0, meeting_place, local_rank=0, backend="gloo")
        initialize_model_parallel(1, 1, backend="gloo")


def config_of(folder: Path, **overrides: object) -> Any:
    """Reads the folder's config.json as `vllm serve` does, with its `quantization_config`."""
    from vllm.config import ModelConfig, VllmConfig

    model = ModelConfig(str(folder), hf_overrides=overrides, skip_tokenizer_init=True, enforce_eager=True)
    return VllmConfig(model_config=model)


def weights_in(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        yield from load_file(path).items()


def load(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    # vLLM does not complain about a quantized model's parameter that no tensor fills.
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_weights(iter(weights))


@contextmanager
def built(config: Any) -> Iterator[torch.nn.Module]:
    """Gives the model without its weights, for `load` to fill."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(config.model_config.dtype), set_current_vllm_config(config), torch.no_grad():
        yield initialize_model(config)
