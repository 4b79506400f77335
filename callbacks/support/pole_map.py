"""Draw a CartPole network's value and greedy action over the pole's angle and angular velocity.

It is drawn with Pillow: a Matplotlib figure would take as long as a thousand steps of training.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

MAX_ANGLE, MAX_VELOCITY = 12, 120  # Degrees, and degrees per second.
CELLS, SIDE = 40, 200
WIDTH, HEIGHT, TOP, VALUE_LEFT, PUSH_LEFT = 540, 290, 26, 70, 320
VALUE_COLORS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])  # Viridis.
PUSH_COLORS = np.array([[0, 114, 178], [230, 159, 0]], np.uint8)  # Left and right, safe for the color-blind.
LEGEND_TOP = TOP + SIDE + 42


@cache
def get_pole_states() -> np.ndarray:
    """Return the state of each cell, row by row from the top left, with the cart at rest in the middle."""
    centers = (np.arange(CELLS) + 0.5) / CELLS * 2 - 1
    angles, velocities = np.meshgrid(np.radians(MAX_ANGLE) * centers, np.radians(MAX_VELOCITY) * -centers)
    states = np.zeros((CELLS * CELLS, 4), np.float32)
    states[:, 2], states[:, 3] = angles.ravel(), velocities.ravel()
    return states


def draw_pole_map(q: np.ndarray) -> Image.Image:
    """Return the image, given the Q-values of :func:`get_pole_states`."""
    values = q.max(axis=1)
    low, high = values.min(), values.max()
    image = _draw_frame().copy()
    value_colors = _map_to_colors((values - low) / (high - low or 1))
    for left, colors in (VALUE_LEFT, value_colors), (PUSH_LEFT, PUSH_COLORS[q.argmax(axis=1)]):
        cells = Image.fromarray(colors.reshape(CELLS, CELLS, 3))
        image.paste(cells.resize((SIDE, SIDE), Image.Resampling.NEAREST), (left, TOP))
    canvas = ImageDraw.Draw(image)
    canvas.text((VALUE_LEFT + 45, LEGEND_TOP), _format_number(low), "black", anchor="ra", font_size=12)
    canvas.text((VALUE_LEFT + 155, LEGEND_TOP), _format_number(high), "black", font_size=12)
    return image


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _map_to_colors(fractions: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 1, len(VALUE_COLORS))
    return np.stack([np.interp(fractions, stops, channel) for channel in VALUE_COLORS.T], axis=-1).astype(np.uint8)


@cache
def _draw_frame() -> Image.Image:
    """Draw the titles, axes and legends, which are the same in every image."""
    frame = Image.new("RGB", (WIDTH, HEIGHT), "white")
    canvas = ImageDraw.Draw(frame)

    def draw_text(x: float, y: float, text: str, anchor: str = "ma") -> None:
        canvas.text((x, y), text, "black", anchor=anchor, font_size=12)

    for left, title in (VALUE_LEFT, "Predicted value"), (PUSH_LEFT, "Greedy action"):
        draw_text(left + SIDE / 2, 6, title)
        draw_text(left + SIDE / 2, TOP + SIDE + 19, "Pole angle, degrees to the right")
        for fraction in -1, 0, 1:
            draw_text(left + SIDE * (1 + fraction) / 2, TOP + SIDE + 3, str(fraction * MAX_ANGLE))
            draw_text(left - 5, TOP + 5 + (SIDE - 10) * (1 - fraction) / 2, str(fraction * MAX_VELOCITY), "rm")
    label = Image.new("RGB", (SIDE, 18), "white")
    ImageDraw.Draw(label).text((SIDE / 2, 2), "Angular velocity, degrees/s", "black", anchor="ma", font_size=12)
    frame.paste(label.rotate(90, expand=True), (14, TOP))
    color_bar = _map_to_colors(np.tile(np.linspace(0, 1, 100), (14, 1)))
    frame.paste(Image.fromarray(color_bar), (VALUE_LEFT + 50, LEGEND_TOP))
    for x, color, name in zip((PUSH_LEFT + 40, PUSH_LEFT + 110), PUSH_COLORS.tolist(), ("left", "right"), strict=True):
        canvas.rectangle((x, LEGEND_TOP, x + 14, LEGEND_TOP + 14), tuple(color))
        draw_text(x + 20, LEGEND_TOP, name, "la")
    return frame
