"""What a large image costs when it is run whole: detail, and memory."""

from d2trace.errors import TooLargeError
from d2trace.machine import usable_memory
from d2trace.manifest import Manifest

_STRONGLY_SHRUNK = 4  # a phone's 12 megapixels, at detectron2's usual 800, stay just under
_BYTES_TO_RESIZE = 40  # for each pixel, in the graph


def shrinking(manifest: Manifest, height: int, width: int) -> float:
    """The image's pixels for each of the network's, along a side."""
    rule, (short, long) = manifest.preprocessing, sorted((height, width))
    if fixed := rule.get("fixed_size"):
        return max(height / fixed[0], width / fixed[1])
    return max(short / rule["min_size"], long / rule["max_size"]) if rule.get("min_size") else 1


def shrinking_note(manifest: Manifest, height: int, width: int) -> str | None:
    if shrinking(manifest, height, width) <= _STRONGLY_SHRUNK:
        return None
    tile = min(manifest.preprocessing.get("fixed_size") or [manifest.preprocessing["min_size"]])
    return (
        f"an image is shrunk more than {_STRONGLY_SHRUNK} times for this model, and small objects "
        "may be lost. To look closer, use --tile with the size of your training images, such as "
        f"--tile {tile}"
    )


def check_memory(name: str, height: int, width: int) -> None:
    """Refuses at once what would end with the system killing the process."""
    needed = height * width * _BYTES_TO_RESIZE
    if needed > (there := usable_memory()):
        raise TooLargeError(
            f"{name}: at {height}x{width} it needs about {needed / 1e9:.1f} GB, and this "
            f"machine or container has {there / 1e9:.1f}\n  Use --tile, or shrink it."
        )
