"""What every picture shares: an SVG document, text that stays text, and a colour for each device.

A picture is a light card with a border of its own, so it reads the same on a dark page. It has no
style sheet and no ids, which would leak into the notebook around it.
"""

from colorsys import hls_to_rgb
from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, tostring

from scheduler.text import printable

PAPER = "#ffffff"
INK = "#1f2328"
FAINT_INK = "#59636e"
RULE = "#d1d9e0"

FONT_SIZE = 12
CHARACTER_WIDTH = 0.61 * FONT_SIZE  # In the widest of the usual monospaced fonts.

_FIRST_HUE = 0.59  # Blue.
_HUE_STEP = 0.382  # The golden angle, which keeps any number of hues apart.


def document(width: float, height: float, title: str) -> Element:
    """An empty SVG document. The title is for screen readers."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= _attributes(
        width=width,
        height=height,
        viewBox=f"0 0 {_number(width)} {_number(height)}",
        style="max-width: 100%; height: auto",  # A narrow page would otherwise cut it off.
        role="img",
        aria_label=title,
        font_family="'DejaVu Sans Mono', Menlo, Consolas, monospace",
        font_size=FONT_SIZE,
    )
    add(svg, "rect", x=0.5, y=0.5, width=width - 1, height=height - 1, fill=PAPER, stroke=RULE)
    return svg


def add(parent: Element, tag: str, /, **attributes: str | float) -> Element:
    """Add an element as the last child. `stroke_width=2` becomes `stroke-width="2"`."""
    return SubElement(parent, tag, _attributes(**attributes))


def add_text(
    parent: Element, text: str, x: float, y: float, /, **attributes: str | float
) -> Element:
    """Add one line of text, whose baseline is at `y`."""
    element = add(parent, "text", **{"x": x, "y": y, "fill": INK, **attributes})
    element.text = printable(text)
    return element


def add_tooltip(parent: Element, *lines: str) -> None:
    """Add the text that a browser shows while the pointer is over `parent`."""
    add(parent, "title").text = "\n".join(map(printable, lines))


def markup(svg: Element) -> str:
    return tostring(svg, encoding="unicode")


def text_width(text: str) -> float:
    """The width of a text as `add_text` draws it, at the usual font size."""
    columns = sum(2 if east_asian_width(char) in "WF" else 1 for char in printable(text))
    return columns * CHARACTER_WIDTH


def fitted(text: str, width: float) -> str:
    """As much of the text as fits. Its end is kept, where a scoped name says the most."""
    text = printable(text)
    if text_width(text) <= width:
        return text
    text = text[len(text) - min(len(text), int(width / CHARACTER_WIDTH)) :]
    while text and text_width(f"…{text}") > width:
        text = text[1:]
    return f"…{text}" if text else ""


def truncated(text: str, width: float) -> str:
    """As much of the text as fits, from its start."""
    return fitted(printable(text)[::-1], width)[::-1]


def device_colour(index: int) -> str:
    """The colour of the lines and bars of the runtime's device at this position."""
    return _colour(index, lightness=0.36)


def device_tint(index: int) -> str:
    """A pale fill in a device's hue, on which text in INK is legible."""
    return _colour(index, lightness=0.91)


def _colour(index: int, lightness: float) -> str:
    channels = hls_to_rgb((_FIRST_HUE + index * _HUE_STEP) % 1, lightness, 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _attributes(**attributes: str | float) -> dict[str, str]:
    return {
        name.replace("_", "-"): printable(value) if isinstance(value, str) else _number(value)
        for name, value in attributes.items()
    }


def _number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")
