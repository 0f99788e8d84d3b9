"""Blanks this machine's folders in an AOTInductor package."""

import io
import os
import re
import sys
import zipfile
from pathlib import Path

_SHORTEST = 8  # /usr tells nothing, and a few bytes could also occur among the weights


def blank_paths(package: Path) -> None:
    """The compiler writes them into its sources and its library, where no length may change."""
    import torch

    from d2trace.tracing.torch_private import inductor_cache_dir

    folders = [inductor_cache_dir(), Path(torch.__file__).parents[1], sys.prefix, sys.base_prefix]
    folders += [Path.home(), Path.cwd(), Path(__file__).parents[3]]
    names = {os.fsencode(form(one)) for one in folders for form in (str, os.path.realpath)}
    longest_first = sorted((one for one in names if len(one) >= _SHORTEST), key=len, reverse=True)
    private = re.compile(b"|".join(map(re.escape, longest_first)))
    whole = zipfile.ZipFile(io.BytesIO(package.read_bytes()))
    with whole, zipfile.ZipFile(package, "w") as blanked:
        for name in whole.namelist():
            # Still from the root, so that no library is looked for in the working directory.
            content = private.sub(lambda found: b"/".ljust(len(found[0]), b"_"), whole.read(name))
            blanked.writestr(zipfile.ZipInfo(name), content)
