import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
README = ROOT / "README.md"
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "d2trace" / "__init__.py").read_text())[0]

ONNX = ["onnx", "onnx-ir", "onnxscript", "onnxruntime"]
OPENVINO = [*ONNX, "openvino", "nncf"]  # an OpenVINO model is converted from the ONNX one
RAY = ["ray[data]"]
QAT = ["torchao"]
SERVE = ["fastapi", "uvicorn", "python-multipart"]
VIDEO = ["av"]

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
        "d2trace.configs": ["*.yaml", "*.json"],
        "d2trace.demo": ["*.safetensors", "*.png"],
    },
    # Not detectron2, which is not on PyPI, nor torch: running an ONNX artifact needs neither.
    install_requires=[
        "contourpy",
        "imagecodecs",  # tifffile's decoders, and 16-bit colour
        "numpy",
        "pillow",
        "pycocotools",
        "pyyaml",
        "safetensors",
        "tabulate",
        "tifffile",
        "tqdm",
    ],
    extras_require={
        "onnxruntime": ["onnxruntime"],  # only to run an ONNX artifact
        "onnx": ONNX,
        "onnx-gpu": [*ONNX[:-1], "onnxruntime-gpu"],
        "openvino": OPENVINO,
        "ray": RAY,
        "qat": QAT,
        "serve": SERVE,
        "video": VIDEO,
        "lvis": ["lvis"],
        "supervision": ["supervision"],
        "reference": ["huggingface_hub"],  # for tools/train_reference.py
        # detectron2's PointRend imports OpenCV without declaring it.
        "test": [
            *OPENVINO,
            *RAY,
            *QAT,
            *SERVE,
            *VIDEO,
            "supervision",
            "tritonclient[http,grpc]",
            "torch-pruning",
            "hypothesis",
            "opencv-python-headless",
            "pytest",
            "pytest-xdist",
        ],
        "test-all": ["tensorrt-rtx-cu13; sys_platform == 'linux'"],
        "lint": ["import-linter", "mypy", "ruff", "types-PyYAML"],
    },
    entry_points={"console_scripts": ["d2trace = d2trace.cli.main:main"]},
)
