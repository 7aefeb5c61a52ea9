"""The requirements: the torch that is installed, with the TorchRec and FBGEMM built for it.

With ranges in place of these pins, pip could pick three that cannot load together. TorchRec
requires `fbgemm-gpu`, which cannot be imported without an NVIDIA driver. Without one, an empty
distribution of that name stands in, and brings `fbgemm-gpu-cpu`.

    AEFS_TORCH=2.11    this torch, whichever is installed
    AEFS_FBGEMM=cuda   the CUDA build anyway, as when building an image for GPU hosts
    AEFS_FBGEMM=cpu    the CPU build anyway
    AEFS_FBGEMM=wheel  a requirement that names no folder, for wheels that leave this checkout
"""

import os
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from aefs_rec.compatibility import DEFAULT_TORCH, FBGEMM_FOR_TORCH, has_nvidia_driver, minor  # noqa: E402

# pip hides the environment's packages from a build, but runs it with that environment's Python.
installed = metadata.distributions(name="torch", path=[sysconfig.get_path("platlib")])
torch = os.environ.get("AEFS_TORCH") or next((minor(t.version) for t in installed), DEFAULT_TORCH)
if torch not in FBGEMM_FOR_TORCH:
    sys.exit(
        f"aefs-rec works with torch {', '.join(FBGEMM_FOR_TORCH)}, not {torch}. "
        f"To have it replaced, set AEFS_TORCH={DEFAULT_TORCH}."
    )
paired = FBGEMM_FOR_TORCH[torch]
build = os.environ.get("AEFS_FBGEMM") or ("cuda" if has_nvidia_driver() else "cpu")
alias = (ROOT / "packaging" / f"fbgemm-gpu-{paired}").as_uri()
cuda = f"fbgemm-gpu=={paired}.*"

setup(
    install_requires=[
        {"cuda": cuda, "wheel": cuda, "cpu": f"fbgemm-gpu @ {alias}"}[build],
        f"torch=={torch}.*",
        f"torchrec=={paired}.*",
        "torchx==0.7.*",
        "filelock",
        "fsspec>=2024.2",
        "jinja2",
        "matplotlib",
        "msgspec[toml]>=0.19",
        "numpy>=2",
        "optuna>=4",
        "psutil",
        "pyarrow>=19",
        "safetensors>=0.5",
        "scipy",
        "tabulate",
        "tensorboard",
        "tqdm",
        "tyro>=1",
    ]
)
