"""The requirements, with the FBGEMM build that this machine can load.

TorchRec requires `fbgemm-gpu`, which cannot be imported without an NVIDIA driver. Without one,
an empty distribution of that name stands in, and brings `fbgemm-gpu-cpu`.

    AEFS_FBGEMM=cuda   the CUDA build anyway, as when building an image for GPU hosts
    AEFS_FBGEMM=cpu    the CPU build anyway
    AEFS_FBGEMM=wheel  a requirement that names no folder, for wheels that leave this checkout
"""

import os
import sys
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from aefs_rec.compatibility import has_nvidia_driver  # noqa: E402

build = os.environ.get("AEFS_FBGEMM") or ("cuda" if has_nvidia_driver() else "cpu")
alias = (ROOT / "packaging" / "fbgemm-gpu").as_uri()
FBGEMM = {"cuda": "fbgemm-gpu==1.8.*", "wheel": "fbgemm-gpu==1.8.*", "cpu": f"fbgemm-gpu @ {alias}"}

setup(
    install_requires=[
        FBGEMM[build],
        "torch==2.13.*",
        "torchrec==1.8.*",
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
