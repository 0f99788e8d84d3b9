"""A report's verdict, and what it says of the artifact and of its checks."""

import os
from pathlib import Path
from typing import Any

from d2trace.errors import VerificationError, first_line
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.origins import HIDDEN, recalled, without_paths
from d2trace.verify.branches.account import described, untaken
from d2trace.verify.report import AFTER_A_LOSS, changes_in_words, findings
from d2trace.workflows.report.content import Block, Report, Table, counted, sentence

_MOST_ROWS, _MOST_NAMES = 300, 100


def verdict(report: Report) -> tuple[str, str, list[str]]:
    """Its kind, its sentence, and what a reader must know beside it."""
    if report.error is not None:
        is_wrong = isinstance(report.error, VerificationError)
        start = "Do not ship it" if is_wrong else "Nothing was exported"
        return "failed", sentence(f"{start}: {without_paths(first_line(report.error))}"), []
    speed = [report.speed_in_words] * bool(report.speed_in_words)
    if len(report.manifests) > 1:
        each = [
            _of_checks(name, one, one.verification)[1] for name, one in report.manifests.items()
        ]
        return "measured", report.outcome, each
    ((name, manifest),) = report.manifests.items()
    kind, words, details = _of_checks(name, manifest, report.verification or manifest.verification)
    if kind == "close" and not report.accuracy:
        details.append(sentence(AFTER_A_LOSS))
    if kind == "tuned" and report.verification:
        details.append("On this page, the original has those settings too.")
    if report.outcome and report.verification is None:
        kind = "measured" if kind in ("verified", "close") else kind
        return kind, report.outcome, [*speed, " ".join([words, *details])]
    return kind, words, [*filter(None, [report.outcome]), *details, *speed]


def _of_checks(
    name: str, manifest: Manifest, checks: dict[str, Any] | None
) -> tuple[str, str, list[str]]:
    name = f"The export “{name}”"
    if checks is None:
        return "not verified", f"{name} has not been compared with the original model.", []
    details, changes = list(map(sentence, findings(checks))), changes_in_words(checks)
    if manifest.source.get("random_weights"):
        words = f"{name} passed verification, but its weights are random: it is not to ship."
        return "random weights", words, details
    if manifest.tuning and not manifest.tuning.get("exact"):
        words = f"{name} passed verification against the model with its tuned settings"
        words += f" ({manifest.tuning['choice']})" + f": {changes}" * bool(changes)
        return "tuned", sentence(words), details
    if "loss" in checks:
        words = f"{name} is close to the original model, in {manifest.precision}"
        return "close", sentence(words + f": {changes}" * bool(changes)), details
    return "verified", f"{name} finds what the original model finds.", details


def facts(name: str, manifest: Manifest) -> Table:
    source, labels, part = recalled(manifest.source), manifest.labels, manifest.part
    config, digest = source.get("config"), source.get("weights_sha256")
    weights = _short(source.get("weights")) or (
        "random" if source.get("random_weights") else "the demo's" if digest else "from memory"
    )
    size, rule = "any size", manifest.preprocessing
    if manifest.static:
        size = "{}x{}".format(*manifest.static)
    if rule.get("fixed_size"):
        size += ", resized to {}x{}".format(*rule["fixed_size"])
    elif rule.get("min_size"):
        size += f", resized to a short side of {rule['min_size']} px"
    threshold = manifest.thresholds.get("score", manifest.thresholds.get("fixed_score"))
    files = [f"{n} ({sha[:12]})" for n, sha in manifest.checksums.items() if n != RECORD_NAME]
    rows = {
        "artifact": f"{name}: {manifest.format}, {manifest.precision}",
        "files (SHA-256)": ", ".join(files),
        "config": _short(config) if isinstance(config, str) else "from memory",
        "overrides": " ".join(without_paths(source.get("overrides") or ())),
        "weights": weights + " (EMA)" * bool(source.get("ema")),
        "their SHA-256": digest or "",
        "part": part and (part["path"] or "a module"),
        "classes": _listed(labels.class_names),
        "semantic classes": _listed(labels.semantic_names),
        "images": not part and size + f", {manifest.batch} at a time" * bool(manifest.batch),
        "outputs": ", ".join(spec.name for spec in manifest.outputs),
        "score threshold": "" if threshold is None else f"{threshold:g}",
        "made with": ", ".join(f"{key} {value}" for key, value in manifest.versions.items()),
    }
    return Table((), [[key, str(value)] for key, value in rows.items() if value])


def checks(manifest: Manifest, verification: dict[str, Any] | None) -> list[Block]:
    """`verification` is this run's; without one, that of the export is shown."""
    if (done := verification or manifest.verification) is None:
        return ["Nothing was checked, as it was exported with --no-verify. Run d2trace verify."]
    blocks: list[Block] = []
    if done.get("passed"):
        when = "The" if verification else "When it was exported, the"
        routes = " and by ".join(done.get("routes", ["d2trace.load"]))
        blocks.append(f"{when} file was run by {routes}, and compared with {done['reference']}.")
    blocks += _cases(done)
    if manifest.branches and done.get("passed"):
        # A check against recorded results has no model whose branches it could follow.
        blocks.append(
            _branches(manifest, manifest.verification or done if "provider" in done else done)
        )
    elif manifest.branches:
        blocks.append("The branches in the model's own code were not all checked.")
    elif done.get("passed"):
        blocks.append("The model has no branches in code of its own.")
    lines = [f"Not covered: {gap}" for gap in done.get("not_covered", ())]
    lines += [f"No image reached {one}" for one in done.get("forced", ()) if one[0] != "`"]
    lines += [f"Note: {note}" for note in dict.fromkeys([*manifest.notes, *done.get("notes", ())])]
    return blocks + [without_paths(lines)] * bool(lines)


def _cases(done: dict[str, Any]) -> list[Block]:
    result = "passed" if done.get("passed") else "ran"
    if "calls" in done:
        headers = ["call", "result", "values"]
        rows = [[call["name"], result, f"{call['values']:,}"] for call in done["calls"]]
    else:
        headers, rows = ["case", "result", "detections compared"], []
        for case in done["images"]:
            name, count = "{} ({}x{})".format(case["name"], *case["size"]), str(case["detections"])
            if "threshold" in case:
                name += f", at a threshold of {case['threshold']:.3g}"
                count = "their number" if "loss" in done else count
            rows.append([name, result, count])
    more = [f"And {counted(len(rows) - _MOST_ROWS, 'case')} more."] * (len(rows) > _MOST_ROWS)
    rows = rows[:_MOST_ROWS]
    if done.get("failed"):
        rows.append([done["failed"], "FAILED", ""])
    return [Table(headers, rows, 2), *more] if rows else []


def _branches(manifest: Manifest, done: dict[str, Any]) -> Table:
    rows = []
    for side in sorted(untaken(manifest.branches, [])):
        text, how = described(manifest.branches, side), "compared on a case that got there"
        for key, start in (
            ("forced", "no image got there; compared "),
            ("not_covered", "NOT compared: "),
        ):
            for line in done.get(key, ()):
                if without_paths(line).startswith(prefix := f"{without_paths(text)}: "):
                    how = start + without_paths(line).removeprefix(prefix)
        rows.append([without_paths(text), how])
    return Table(["side of a branch", "how it was checked"], rows)


def _short(path: str | None) -> str:
    """With its folder's name, which tells one run from another."""
    if path and os.path.isabs(path):
        return "/".join(Path(path).parts[1:][-2:])
    return without_paths(path or "").removeprefix(HIDDEN)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more
