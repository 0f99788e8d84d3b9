#!/usr/bin/env python
"""Every way to run a model on this CPU, interleaved in one run. docs/speed.md has the method.

Exports are kept in --work and used again; delete it after changing d2trace. The routes
"load_module" and "converted" start from the export of the route "d2trace graphmodule fp32".
"""

import argparse
import json
import os
import re
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")

import benchmark_drop_ins as drop_ins  # noqa: E402
import benchmark_rivals as rivals  # noqa: E402
from PIL import Image  # noqa: E402

import d2trace  # noqa: E402
from d2trace.formats import FORMATS  # noqa: E402
from d2trace.machine import usable_cores  # noqa: E402
from d2trace.models.scenes import drawn_scene  # noqa: E402
from d2trace.progress import Progress  # noqa: E402
from d2trace.workflows.bench import runners  # noqa: E402
from d2trace.workflows.bench.timing import Contender, Result, race, table  # noqa: E402

MODELS = {
    "mask_rcnn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "faster_rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "demo": "demo",
}
LOSSY = [("onnx", "int8"), ("openvino", "int8"), ("openvino", "bf16"), ("graphmodule", "bf16")]
OURS = [(format, "fp32") for format in FORMATS] + LOSSY
SIZE = (800, 1067)


def reference_of(name: str, weights: Path | None) -> Any:
    from d2trace.verify.detector.reference import Reference

    overrides = ["TEST.DETECTIONS_PER_IMAGE", "20"]
    random = name != "demo" and weights is None
    return Reference(d2trace.build_model(MODELS[name], weights, overrides, random_weights=random))


def prepare(
    name: str, work: Path, wanted: re.Pattern[str], image: Any, verify: bool
) -> dict[str, Contender]:
    import torch

    work.mkdir(parents=True, exist_ok=True)
    reference, weights = reference_of(name, None), work / "weights.pth"
    if not weights.exists():  # eager loads a checkpoint, as users' would
        torch.save({"model": reference.model.state_dict()}, weights)
    make_reference = partial(reference_of, name, weights)
    entries: dict[str, Contender] = {"eager": partial(runners.eager, make_reference)}
    if wanted.search("torch.compile"):
        entries["torch.compile"] = partial(runners.eager, partial(rivals.compiled, make_reference))
    scenes = [drawn_scene(*SIZE, seed + 1) for seed in range(3)]
    for route in rivals.ROUTES:
        if wanted.search(label := f"hand-made {route}"):
            rivals.make(route, make_reference, [image, *scenes], work / "by-hand")
            entries[label] = partial(rivals.by_hand, route, work / "by-hand", reference.info.rule)

    if wanted.search("DefaultPredictor"):
        os.environ["D2TRACE_CACHE"] = str(work / "cache")
        cached = drop_ins.cached_artifact(MODELS[name], weights)
        entries["the cached artifact, by d2trace.load"] = partial(runners.artifact, cached)
        for home in ("detectron2.engine", "d2trace"):
            opened = partial(drop_ins.default_predictor, home, MODELS[name], weights)
            entries[f"{home}.DefaultPredictor"] = opened

    (work / "calibration").mkdir(exist_ok=True)
    for number, scene in enumerate(scenes):
        Image.fromarray(scene).save(work / "calibration" / f"{number}.png")
    for format, precision in OURS:
        if not wanted.search(label := f"d2trace {format} {precision}"):
            continue
        folder = work / f"{format}-{precision}"
        if not folder.exists():
            started = time.monotonic()
            # Random weights say nothing about int8's accuracy; docs/speed.md measures that apart.
            options: dict[str, Any] = (
                {"calibrate": work / "calibration", "verify": False}
                if precision == "int8"
                else {"verify": verify}
            )
            options |= {"static": SIZE} if FORMATS[format].is_compiled else {}
            d2trace.export(reference.model, folder, format=format, precision=precision, **options)
            print(f"exported {label} in {time.monotonic() - started:.0f} s", file=sys.stderr)
        entries[label] = partial(runners.artifact, str(folder), trust_code=True)
        if format == "graphmodule" and wanted.search(label := f"{label}, stock torch"):
            entries[label] = partial(runners.artifact, str(folder), stock=True)

    source = work / "graphmodule-fp32"
    for label in filter(wanted.search, ("load_module", "load_module, compiled")):
        entries[label] = partial(drop_ins.module, str(source), "compiled" in label)
    for format in ("onnx", "openvino"):
        if wanted.search(label := f"converted to {format}"):
            if not (folder := work / f"converted-{format}").exists():
                d2trace.convert(source, folder, format=format, verify=verify)
            entries[label] = partial(runners.artifact, str(folder))
    return entries


def chart(results: dict[str, Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    base = results["eager"].median
    speeds = {name: base / result.median for name, result in results.items() if not result.error}
    names = sorted(speeds, key=speeds.__getitem__)
    axes = Figure(figsize=(7, 0.32 * len(names) + 1), layout="constrained").subplots()
    colours = ["#1f6fb2" if name.startswith("d2trace") else "#a9b0b8" for name in names]
    axes.bar_label(axes.barh(names, [speeds[n] for n in names], color=colours), fmt=" %.2fx")
    axes.set(
        title=title, xlabel="speed against eager detectron2", xlim=(0, max(speeds.values()) * 1.12)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--routes", type=re.compile, default="", metavar="REGEX")
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "benchmark")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, help="0 only makes the exports")
    parser.add_argument("--no-verify", action="store_true", help="make the exports sooner")
    args = parser.parse_args()
    image = drawn_scene(*SIZE)
    for name in args.models:
        entries = prepare(name, args.work / name, args.routes, image, not args.no_verify)
        if args.rounds:
            results = race(entries, image, args.threads, args.rounds, Progress())
            print(f"\n{name}, {args.threads} threads\n\n{table(results)}", flush=True)
            chart(
                results, f"{name}, 800x1067, {args.threads} CPU threads", args.work / f"{name}.png"
            )
            plain = {route: asdict(result) for route, result in results.items()}
            (args.work / f"{name}.json").write_text(json.dumps(plain, indent=1))


if __name__ == "__main__":
    main()
