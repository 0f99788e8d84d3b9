import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
README = ROOT / "README.md"
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "d2trace" / "__init__.py").read_text())[0]

# Each lower bound is the oldest release that has been tested: see docs/versions.md.
ONNX_RUNTIME = "onnxruntime>=1.23.2"
ONNX_RUNTIME_GPU = [  # before 1.25, which needs Python 3.11, RoiAlign runs on the CPU
    "onnxruntime-gpu[cuda,cudnn]>=1.25; python_version >= '3.11'",
    "onnxruntime-gpu[cuda,cudnn]>=1.23.2; python_version < '3.11'",
]
TO_ONNX = ["onnx>=1.18", "onnx-ir>=0.1.13", "onnxscript>=0.5.7"]
ONNX = [*TO_ONNX, ONNX_RUNTIME]
OPENVINO = [*ONNX, "openvino>=2026.5", "nncf>=3.4"]  # its model is converted from the ONNX one
RAY = ["ray[data]>=2.44"]
QAT = ["torchao>=0.15"]
SERVE = ["fastapi>=0.115.12", "starlette>=0.46", "uvicorn>=0.30", "python-multipart>=0.0.18"]
VIDEO = ["av>=18"]
SEGMENTATION = ["hotcoco>=1.3"]  # mIoU and PQ
SUPERVISION = ["supervision>=0.25"]

setup(
    name="d2trace",
    version=VERSION,
    description="Trace, export and verify detectron2 models",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["d2trace", "d2trace.*"]), "d2trace.configs"],
    package_dir={"d2trace.configs": "configs"},
    package_data={
        "d2trace": ["py.typed"],
        "d2trace.models.config": ["upstream.txt"],
        "d2trace.configs": ["*.yaml", "*.json"],
        "d2trace.workflows.report": ["*.html"],
        "d2trace.demo": ["*.safetensors", "*.png"],
    },
    # Not detectron2, which is not on PyPI, nor torch: running an ONNX artifact needs neither.
    install_requires=[
        "contourpy>=1.0.7",
        "imagecodecs>=2023.7.10",  # tifffile's decoders, and 16-bit colour
        "jinja2>=3.1.6",
        "numpy>=1.24",
        "pillow>=9.2",
        "psutil>=7.2; sys_platform == 'win32'",  # cores and memory
        "pycocotools>=2.0.7",
        "pyyaml>=6",
        "safetensors>=0.4",
        "tabulate>=0.9",
        "tifffile>=2023.7.10",
        "tqdm>=4.64",
    ],
    extras_require={
        "onnxruntime": [ONNX_RUNTIME],  # only to run an ONNX artifact
        "onnx": ONNX,
        "onnx-gpu": [*TO_ONNX, *ONNX_RUNTIME_GPU],
        "openvino": OPENVINO,
        "ray": RAY,
        "qat": QAT,
        "serve": SERVE,
        "video": VIDEO,
        "lvis": ["lvis>=0.5.3"],
        "segmentation": SEGMENTATION,
        "supervision": SUPERVISION,
        "reference": ["huggingface_hub"],  # for tools/train_reference.py
        # detectron2's PointRend imports OpenCV without declaring it.
        "test": [
            *OPENVINO,
            *RAY,
            *QAT,
            *SERVE,
            *VIDEO,
            *SUPERVISION,
            *SEGMENTATION,
            "tritonclient[http,grpc]",
            "torch-pruning",
            "hypothesis",
            "opencv-python-headless",
            "pytest",
            "pytest-xdist",
        ],
        "test-all": ["playwright", "tensorrt-rtx-cu13; sys_platform == 'linux'"],
        "lint": ["import-linter", "mypy", "ruff", "types-PyYAML"],
    },
    entry_points={"console_scripts": ["d2trace = d2trace.cli.main:main"]},
)
