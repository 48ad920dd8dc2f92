"""Grouped bars on a logarithmic axis, as SVG."""

import math
from html import escape

_COLOURS = ("#1f6feb", "#8b949e", "#c9d1d9")
_LEFT, _WIDTH, _TOP, _BAR, _GAP = 110, 560, 62, 13, 11


def bar_chart(title: str, groups: dict[str, dict[str, float]], floor: float) -> str:
    """Bars start at `floor`, the least that any could take."""
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    span = math.log(max(value for bars in groups.values() for value in bars.values()) / floor)
    parts, y = [_text(12, 22, f"{title}, on a log scale from the floor of {floor:.2f}", 'font-weight="600"')], _TOP
    for index, name in enumerate(series):
        parts += [_box(_LEFT + index * 150, 35, 11, _COLOURS[index]), _text(_LEFT + index * 150 + 16, 45, name)]
    for group, bars in groups.items():
        parts.append(_text(_LEFT - 8, y + 10, group, 'text-anchor="end"'))
        for name, value in bars.items():
            length = max(_WIDTH * math.log(value / floor) / span, 1)
            label = f"{value:,.{1 if value < 100 else 0}f}"
            parts += [_box(_LEFT, y, length, _COLOURS[series.index(name)]), _text(_LEFT + length + 5, y + 10, label)]
            y += _BAR
        y += _GAP
    frame = f'xmlns="http://www.w3.org/2000/svg" width="730" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
