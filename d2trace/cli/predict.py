"""`d2trace predict`: run an artifact over images and folders."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from d2trace.errors import D2TraceError, InputError

if TYPE_CHECKING:
    from d2trace.bulk.results import Results
    from d2trace.manifest import Manifest
    from d2trace.runtime.detections import Detections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", help="the folder that `d2trace trace` wrote")
    parser.add_argument("inputs", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="JSON Lines if it ends in .jsonl, COCO results if in .json; an interrupted run "
        "resumes when repeated (default: JSON Lines on stdout)",
    )
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="write pictures here")
    parser.add_argument(
        "--annotations", type=Path, metavar="JSON", help="take the ids of COCO results from here"
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--score-threshold", type=float, metavar="S", help="default: the one it was exported with"
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """The options shared with `d2trace eval`."""
    parser.add_argument(
        "--category-ids",
        type=_integers,
        metavar="1,2,3",
        help="the category id in --annotations of each class (default: match by name)",
    )
    parser.add_argument(
        "--proposals",
        type=Path,
        metavar="JSON",
        help='for Fast R-CNN: {"image.jpg": [[x0, y0, x1, y1], ...], ...}',
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")
    parser.add_argument("--threads", type=int, metavar="N", help="default: the runtime's choice")


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from d2trace.bulk.files import find_images, read_proposals
    from d2trace.bulk.pictures import PictureFolder
    from d2trace.bulk.stream import decode_ahead, describe, predict_each
    from d2trace.runtime.draw import draw
    from d2trace.runtime.predictor import load
    from d2trace.runtime.records import to_json

    if args.json and args.json.suffix.lower() not in (".json", ".jsonl"):
        raise InputError(
            f"--json {args.json}: the extension chooses the format\n"
            "  Use .jsonl for JSON Lines, or .json for COCO results."
        )
    total = sum(1 for _ in find_images(args.inputs, args.draw))
    pictures = PictureFolder(args.draw, args.inputs) if args.draw else None
    predictor = load(
        args.artifact,
        device=args.device,
        threads=args.threads,
        score_threshold=args.score_threshold,
    )
    proposals = read_proposals(args.proposals, predictor.manifest)
    encode = _encoder(args, predictor.manifest)
    failed = resumed = status = 0

    with _open_results(args, predictor.manifest) as results:

        def wanted(file: str) -> bool:
            undrawn = pictures is not None and not pictures.path(file).exists()
            return undrawn or results.recall(file) is None

        items = decode_ahead(find_images(args.inputs, args.draw), wanted)
        done = predict_each(predictor, items, proposals)
        for item in tqdm(done, total=total, unit="image", disable=total == 1, mininterval=1):
            try:
                if item.error is not None:
                    raise item.error
                if item.found is not None and item.pixels is not None:
                    text = encode(item.found, item.file)
                    if pictures:
                        pictures.save(item.file, draw(item.pixels, item.found))
                    results.remember(item.file, text)
                elif (earlier := results.recall(item.file)) is not None:
                    text, resumed = earlier, resumed + 1
                else:
                    raise InputError("changed during the run\n  Repeat the command.")
                results.write(text)
            except D2TraceError as error:
                failed, status = failed + 1, max(status, error.exit_status)
                message = describe(error, item.file)
                tqdm.write(f"error: {message}", file=sys.stderr)
                results.write_failure(to_json({"file": item.file, "error": message}))

    summary = [f"{total - failed} of {total} images done"]
    if resumed:
        summary.append(f"{resumed} of them by an earlier run")
    if failed < total:
        places = {"results": args.json, "pictures": args.draw}
        summary += [f"{what} in {place}" for what, place in places.items() if place]
    print(", ".join(summary), file=sys.stderr)
    return status


def _encoder(args: argparse.Namespace, manifest: Manifest) -> Callable[[Detections, str], str]:
    """The function that gives one image's text in the chosen format."""
    from d2trace.bulk.files import FileIndex
    from d2trace.runtime import coco
    from d2trace.runtime.records import to_json, to_record

    if args.category_ids and not args.annotations:
        raise InputError("--category-ids refers to an annotation file\n  Add: --annotations JSON")
    if not args.json or args.json.suffix.lower() == ".jsonl":
        if args.annotations:
            raise InputError("--annotations is for COCO results\n  Add: --json results.json")
        return lambda found, file: to_json(to_record(found, file))

    outputs = {spec.name for spec in manifest.outputs}
    if "boxes" not in outputs:
        raise InputError("COCO results hold boxes, and this model has none\n  Use a .jsonl file.")
    if lost := outputs - set(coco.RESULT_OUTPUTS):
        print(f"note: only a .jsonl file holds {', '.join(sorted(lost))}", file=sys.stderr)
    images: FileIndex | None = None
    category_ids: list[int | None] | None = list(manifest.labels.class_ids) or None
    if args.annotations:
        data = coco.read_annotations(args.annotations)
        images = FileIndex(
            {entry["file_name"]: entry for entry in data["images"]}, args.annotations
        )
        category_ids, how = coco.match_categories(
            manifest.labels, data["categories"], args.category_ids
        )
        print(f"categories matched {how}", file=sys.stderr)
    else:
        ids = "file paths" if category_ids else "file paths and class indices"
        print(f"note: without --annotations, {ids} stand for the ids", file=sys.stderr)

    def encode(found: Detections, file: str) -> str:
        image = images[file] if images else {"id": file}
        coco.check_size(image, found.image_size, file)
        return ",\n".join(map(to_json, coco.to_results(found, image["id"], category_ids)))

    return encode


def _open_results(args: argparse.Namespace, manifest: Manifest) -> AbstractContextManager[Results]:
    from d2trace.bulk.results import Results, results_file
    from d2trace.publish import sha256

    if not args.json:
        return nullcontext(Results(sys.stdout))
    side_files = [file and sha256(file) for file in (args.annotations, args.proposals)]
    model = [manifest.checksums, vars(manifest.labels)]
    settings = [model, side_files, args.category_ids, args.score_threshold, str(args.draw)]
    return results_file(args.json, json.dumps(settings))


def _integers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, not {text!r}") from None
