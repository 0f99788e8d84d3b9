#!/usr/bin/env python
"""Export generated inference programs, and compare each file with eager on every side.

Exits with 1 if an export is wrong or ends in a raw traceback.
"""

import argparse
import gc
import importlib
import logging
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="of the first; the others count up")
    parser.add_argument("--format", choices=["graphmodule", "onnx"], default="graphmodule")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for programs that do not pass")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="check one kept program")
    parser.add_argument(
        "--shrink",
        type=int,
        default=0,
        metavar="N",
        help="spend up to N exports on making each program that does not pass smaller",
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    if options.replay and not options.replay.is_file():
        parser.error(f"{options.replay} is not a file; give one that --keep wrote")
    if options.shrink and not options.keep:
        parser.error("--shrink needs --keep, for the programs that it finds")
    return options


def generated(name: str) -> Any:
    """From this checkout, even if d2trace comes from another one, which has its own `tests`."""
    if "tests" not in sys.modules:
        sys.modules["tests"] = package = type(sys)("tests")
        package.__path__ = [str(ROOT / "tests")]
    return importlib.import_module(f"tests.capture.own_code.generated.{name}")


def keep(file: Path, source: str, outcome: Any) -> None:
    """The message goes last, so that its line numbers hold."""
    lines = [outcome.kind, *outcome.message.splitlines()]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source + "\n" + "".join(f"# {line}\n" for line in lines))


def print_tally(outcomes: dict[int, Any]) -> None:
    for kind, count in Counter(one.kind for one in outcomes.values()).most_common():
        alike = {seed: one for seed, one in outcomes.items() if one.kind == kind}
        print(f"{count:5} {kind} ({count / len(outcomes):.0%})", end="")
        named = sum(one.names_line for one in alike.values())
        print(f", {named} with the program's line" if named else "")
        for cause, times in Counter(one.cause for one in alike.values() if one.cause).most_common():
            seeds = [seed for seed, one in alike.items() if one.cause == cause]
            print(f"{times:10} {cause}  {seeds[:6]}")
    reached = sum(one.reached for one in outcomes.values())
    print(f"the inputs reach {reached} of {sum(one.sides for one in outcomes.values())} sides")


def run(options: argparse.Namespace) -> bool:
    """Whether there was a fault."""
    check, search = generated("check"), generated("search")
    print(f"testing {Path(check.d2trace.__file__).parent}", flush=True)
    if options.replay:
        outcome = check.check(options.replay.read_text(), options.format)
        print(outcome.kind, outcome.message, sep="\n")
        return outcome.kind in check.FAULTS
    logging.disable(logging.WARNING)  # notes, and pages from torch about a file it cannot open
    outcomes, since = {}, time.process_time()
    for seed in range(options.seed, options.seed + options.count):
        source = search.program(seed)
        outcome = outcomes[seed] = check.check(source, options.format)
        if outcome.kind in check.FAULTS:
            print(f"seed {seed}: {outcome.kind}: {outcome.cause}", flush=True)
        if options.keep and outcome.kind != check.RIGHT:
            if options.shrink:
                source, outcome = search.shrunk(seed, outcome, options.format, options.shrink)
            name = f"{outcome.kind.lower().replace(' ', '-')}-{options.format}-{seed}.py"
            keep(options.keep / name, source, outcome)
        if len(outcomes) % 50 == 0:
            each, since = (time.process_time() - since) / 50, time.process_time()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(f"{len(outcomes)} done, {each:.2f} s of CPU each, peak {peak} MB", flush=True)
    print_tally(outcomes)
    return any(one.kind in check.FAULTS for one in outcomes.values())


def main() -> int:
    options = arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    gc.set_threshold(100_000)  # as `d2trace trace` does
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state  # for d2trace's records of where models came from
        return int(run(options))


if __name__ == "__main__":
    sys.exit(main())
