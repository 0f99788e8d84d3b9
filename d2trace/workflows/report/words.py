"""A report's verdict, and what it says of the artifact and of its checks."""

import os
from pathlib import Path
from typing import Any

from d2trace.errors import VerificationError, first_line
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.origins import HIDDEN, recalled, without_paths
from d2trace.verify.branches.account import described, untaken
from d2trace.verify.report import changes_in_words, findings
from d2trace.workflows.report.content import Block, Report, Table, counted, sentence

_MOST_ROWS, _MOST_NAMES = 300, 100


def verdict(report: Report) -> tuple[str, str, list[str]]:
    """Its kind, its sentence, and what a reader must know beside it."""
    if report.error is not None:
        is_wrong = isinstance(report.error, VerificationError)
        start = "Do not ship this export" if is_wrong else "Nothing was exported"
        return "failed", f"{start}: {without_paths(first_line(report.error)).rstrip('.')}.", []
    name, manifest = next((f"The export “{n}”", one) for n, one in report.manifests.items())
    checks, details = report.verification or manifest.verification, list[str]()
    if checks is None:
        kind, words = "not verified", f"{name} has not been compared with the original model."
    elif "loss" in checks:
        kind, words = "close", f"{name} is close to the original model, in {manifest.precision}"
        words += f": {changes}." if (changes := changes_in_words(checks)) else "."
    else:
        kind, words = "verified", f"{name} finds what the original model finds."
    if manifest.tuning and not manifest.tuning.get("exact") and checks is not None:
        kind = "tuned"
        words = (
            f"{name} was tuned for speed ({manifest.tuning['choice']}), and verified against the "
            "model with those settings."
        )
        details += map(sentence, filter(None, [changes_in_words(checks)]))
    details += list(map(sentence, findings(checks))) if checks else []
    details += [report.speed_in_words] * bool(report.speed_in_words)
    if manifest.source.get("random_weights"):
        kind = "random weights"
        details.insert(0, "Its weights are random: this tries out the export, and is not to ship.")
    if report.outcome and report.verification is None:
        is_one = len(report.manifests) == 1
        details = [words, *details] if is_one else []
        return kind if is_one and kind != "verified" else "measured", report.outcome, details
    return kind, words, [*filter(None, [report.outcome]), *details]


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
        when = "" if verification else "When it was exported: "
        routes = " and by ".join(done.get("routes", ["d2trace.load"]))
        blocks.append(f"{when}The file was run by {routes}, and compared with {done['reference']}.")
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
    result = "agrees" if "loss" not in done else "within the limit"
    result = result if done.get("passed") else "ran"
    if "calls" in done:
        headers = ["call", "result", "values"]
        rows = [[call["name"], result, f"{call['values']:,}"] for call in done["calls"]]
    else:
        headers = ["case", "result", "size", "threshold", "detections"]
        rows = [
            [case["name"], result, "{}x{}".format(*case["size"])]
            + [f"{case['threshold']:.3g}" if "threshold" in case else "", str(case["detections"])]
            for case in done["images"]
        ]
    more = [f"And {counted(len(rows) - _MOST_ROWS, 'case')} more."] * (len(rows) > _MOST_ROWS)
    rows = rows[:_MOST_ROWS]
    if done.get("failed"):
        rows.append([done["failed"], "FAILED", *[""] * (len(headers) - 2)])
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
