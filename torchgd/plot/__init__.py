"""Pictures of descent. Each function draws on the axes it is given, or on new ones."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("torchgd.plot needs matplotlib: pip install matplotlib") from error

from torchgd.plot.animation import GifWriter, race
from torchgd.plot.curves import losses, metric
from torchgd.plot.line import function
from torchgd.plot.maps import contours, surface
from torchgd.plot.style import colour

__all__ = ["GifWriter", "colour", "contours", "function", "losses", "metric", "race", "surface"]
