"""Everything about a process that decides the bits of its arithmetic: how it is set up, and its fingerprint."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import xxhash

from nightrun.config import SettledConfig
from nightrun.engine.determinism import forbid_eager_fallback, self_test
from nightrun.kernels import fixed_point, processor, products
from nightrun.kernels import library as kernels
from nightrun.kernels.bf16_emulation import emulate_bf16

ARITHMETIC_VERSION = 5  # goes up whenever a change to nightrun moves bits
# The variables that make the math libraries choose other kernels.
_CPU_MATH_VARIABLES = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE")
_GPU_MATH_VARIABLES = (
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLASLT_WORKSPACE_SIZE"),
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TRITON_PTXAS_PATH", "TRITON_DEFAULT_FP_FUSION"),
    *("TORCHINDUCTOR_USE_FAST_MATH", "TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "TORCHINDUCTOR_MIX_ORDER_REDUCTION"),
)
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def set_up(config: SettledConfig, gpu: int | None) -> torch.device:
    """Make this process compute deterministically on its device, test that it does, and return the device."""
    device = _configure(config, gpu)
    if gpu is not None or config.train.compile:
        forbid_eager_fallback()
    self_test(device, half=config.train.precision == "bf16")
    fixed_point.prepare(device)
    return device


def _configure(config: SettledConfig, gpu: int | None) -> torch.device:
    torch.set_flush_denormal(True)  # before any thread starts, so that all inherit it
    torch.set_num_threads(config.cluster.threads)
    if gpu is None:
        if config.train.precision == "bf16" and not processor.has_bf16():
            emulate_bf16()
        return torch.device("cpu")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    # That mode would also fill every new tensor, which costs a pass over it.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False  # it would choose kernels by their timings
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def keep_freed_memory(*, saves_memory: bool) -> None:
    """Stop glibc from handing large blocks back to the kernel, as every step would then fault them in again.

    With sharding, memory counts for more: the holes that gathered weights leave would add up to the whole model.
    Those that recomputed activations leave would double them.
    """
    largest_block = 1 << 24 if saves_memory else 1 << 30
    if sys.platform == "linux":
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, largest_block)
            mallopt(_M_TRIM_THRESHOLD, 2 * largest_block - 1)
            mallopt(_M_TOP_PAD, 1 << 24)


def processor_name() -> str:
    """Name the CPU's maker and instruction set, by which the math libraries choose their kernels."""
    parts = (processor.maker(), platform.machine(), torch.backends.cpu.get_cpu_capability())
    return " ".join(filter(None, parts))


def _cpu_products(config: SettledConfig) -> dict[str, str]:
    """Name the way in which a CPU multiplies matrices, unless that is torch's own for fp32."""
    if config.train.precision == "bf16":
        return {"products": products.bf16_method()}
    library = products.fp32_library(config.cluster.threads or 1)
    is_used = config.trains_language_model or (library == "onednn" and config.optimizer.name == "muon")
    return {"products": library} if is_used and library != "torch" else {}


def machine(device: torch.device) -> int:
    """Return a number that changes when the device is replaced or its machine reboots, which may cure a fault."""
    gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
    return xxhash.xxh32_intdigest(f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{gpu}".encode())


def fingerprint(config: SettledConfig, device: torch.device) -> dict[str, str]:
    """Return what decides the bits, apart from the microbatch size, which is in the history of settings."""
    on_gpu = device.type == "cuda"
    libraries = {
        "transformers": config.model.uses_transformers,
        "peft": config.model.lora,
        "bitsandbytes": config.model.frozen_form == "nf4",
    }
    return {
        "device": torch.cuda.get_device_properties(device).name if on_gpu else processor_name(),
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda) if on_gpu else "none",
        "precision": config.train.precision,
        "attention": config.model.attention,
        "kernels": "nightrun" if not on_gpu and kernels.is_built() else "torch",
        **({} if on_gpu else _cpu_products(config)),
        "compile": str(config.train.compile).lower(),
        "reduction": config.train.reduction,
        "threads": str(config.cluster.threads),
        "arithmetic": str(ARITHMETIC_VERSION),
        "math_settings": _settings_among(_GPU_MATH_VARIABLES if on_gpu else _CPU_MATH_VARIABLES),
        **(_gpu_fingerprint(device) if on_gpu else {}),
        **{library: version(library) for library, used in libraries.items() if used},
    }


def _settings_among(variables: tuple[str, ...]) -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name)) or "default"


def _gpu_fingerprint(device: torch.device) -> dict[str, str]:
    triton = "none"
    with suppress(PackageNotFoundError):
        triton = version("triton")
    return {
        "sms": str(torch.cuda.get_device_properties(device).multi_processor_count),  # kernels split their sums by it
        "cublas": _cublas_version(),
        "cudnn": str(torch.backends.cudnn.version()),
        "triton": triton,
        "tf32": str(torch.backends.cuda.matmul.fp32_precision == "tf32").lower(),
    }


def _cublas_version() -> str:
    """Ask the library that torch has loaded, which LD_LIBRARY_PATH can make another than the one installed with it."""
    try:
        library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        return "unknown"
    major_minor_patch = [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(major_minor_patch):
        library.cublasGetProperty(index, ctypes.byref(part))
    return ".".join(str(part.value) for part in major_minor_patch)
