"""Checks, before they are imported, that torch and FBGEMM were built for each other."""

from importlib import metadata
from pathlib import Path

from aefs_rec.errors import UserError

FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
"""TorchRec has the same minor version as FBGEMM."""
DEFAULT_TORCH = "2.13"
NVIDIA_DRIVER_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/dxg")


def has_nvidia_driver() -> bool:
    return any(Path(file).exists() for file in NVIDIA_DRIVER_FILES)


def check_installation() -> None:
    versions = {name: _version(name) for name in ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu")}
    if problem := diagnose(versions, has_nvidia_driver()):
        raise UserError(problem)


def diagnose(versions: dict[str, str], driver: bool) -> str | None:
    """What is wrong and the command that mends it. A missing package has the version ""."""
    torch, cpu_build = versions["torch"], versions["fbgemm-gpu-cpu"]
    # The alias that stands for the CPU build holds no code.
    gpu_build = "" if versions["fbgemm-gpu"].endswith("+cpu") else versions["fbgemm-gpu"]
    fbgemm = gpu_build or cpu_build
    supported = minor(torch) if minor(torch) in FBGEMM_FOR_TORCH else DEFAULT_TORCH
    wanted = FBGEMM_FOR_TORCH[supported]
    cuda = driver and not (torch.endswith("+cpu") and minor(torch) == supported)
    if minor(torch) != supported or minor(fbgemm) != wanted:
        pair = f"torch {torch or '(missing)'} and FBGEMM {fbgemm or '(missing)'}"
        problem = f"{pair} are not a supported pair"
    elif gpu_build and cpu_build:
        problem = "FBGEMM's CUDA and CPU builds are both installed, and overwrite each other"
    elif gpu_build and not cuda:
        problem = "FBGEMM's CUDA build needs an NVIDIA driver and a CUDA build of torch"
    elif "+cu12" in torch and minor(gpu_build) == "1.8" and "+" not in gpu_build:
        return (
            f"torch {torch} is for CUDA 12, and PyPI's FBGEMM 1.8 for CUDA 13. To mend it, "
            "reinstall fbgemm-gpu from the index that torch came from."
        )
    else:
        return None
    build = "fbgemm-gpu" if cuda else "fbgemm-gpu-cpu"
    return (
        f"{problem}. To mend it, run:\n"
        "  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && "
        f"pip install 'torch=={supported}.*' '{build}=={wanted}.*' && "
        f"pip install --no-deps 'torchrec=={wanted}.*'"
    )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
