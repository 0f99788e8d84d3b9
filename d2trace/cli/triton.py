"""`d2trace triton`: a model repository for Triton Inference Server."""

import argparse

from d2trace.shell import typed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", help="an ONNX artifact")
    parser.add_argument("repository", metavar="FOLDER", help="the model is added to this folder")
    parser.add_argument("--name", default="model", help="the model's name (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    from d2trace.serving.triton import write_triton_repository

    print(f"wrote {write_triton_repository(args.artifact, args.repository, args.name)}")
    print("next:", typed("tritonserver", f"--model-repository={args.repository}"))
    return 0
