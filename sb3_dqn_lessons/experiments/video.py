"""Record greedy episodes as a GIF or an MP4, with a DQN's Q-values beside the picture."""

import base64
import io
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gymnasium as gym
import numpy as np
from PIL import GifImagePlugin, Image, ImageChops, ImageDraw, ImageFont
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..agent.dqn import LessonDQN
from ..callbacks.support.checks import check_integer
from ..callbacks.support.files import atomic_write
from ..callbacks.support.inspection import AnyEnv
from .evaluation import EpisodeResult, run_episode
from .files import GENERATOR, check_output
from .model_files import FilePath
from .runs.eval_env import make_eval_env
from .shell_commands import format_install_command, require_extra

DEFAULT_FPS, MAX_GIF_FPS = 30, 50  # Browsers slow down a GIF whose frames last less than 20 ms.
MIN_PICTURE_SIZE, PANEL_WIDTH = 400, 280
MARGIN, HEADER_HEIGHT, ROW_HEIGHT, FONT_SIZE = 12, 40, 20, 13
MAX_ACTION_ROWS = 18  # Atari's full action set.
BACKGROUND, TEXT, BAR, CHOSEN_BAR = "#EAEAEA", "#222222", "#B5B5B5", "#0072B2"


class Frame(NamedTuple):
    """One state of an episode.

    :param pixels: The compressed RGB picture, of ``size``.
    :param q_values: One per action, with minus infinity for a masked one; None for a final state, or an agent that
        is not a DQN.
    :param action: The chosen index into ``q_values``.
    """

    pixels: bytes
    size: tuple[int, int]
    caption: str
    q_values: np.ndarray | None = None
    action: int = 0


@dataclass
class Video:
    """Recorded episodes. In Jupyter it displays as an animation.

    :param episodes: The seed, return and length of each episode.
    """

    fps: float
    episodes: list[EpisodeResult] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list, repr=False)
    action_names: list[str] = field(default_factory=list, repr=False)

    def save(self, out: FilePath) -> None:
        """Write a .gif or an .mp4 file."""
        out = _check_video_path(out)
        with atomic_write(out) as file:
            (_write_gif if out.suffix.lower() == ".gif" else _write_mp4)(self.render_images(), file, self.fps)

    def _repr_html_(self) -> str:
        _write_gif(self.render_images(), buffer := io.BytesIO(), self.fps)
        return f'<img alt="The agent" src="data:image/gif;base64,{base64.b64encode(buffer.getvalue()).decode()}">'

    def render_images(self) -> Iterator[Image.Image]:
        """Yield the frames as RGB images of one size."""
        width, height = self.frames[0].size
        zoom = -(-MIN_PICTURE_SIZE // max(width, height))
        width, height = zoom * width, zoom * height
        panel = _QValuePanel(self, width) if self.frames[0].q_values is not None else None
        canvas_size = (width + PANEL_WIDTH, max(height, panel.height)) if panel else (width, height)
        for frame in self.frames:
            picture = Image.frombytes("RGB", frame.size, zlib.decompress(frame.pixels))
            image = Image.new("RGB", [size + size % 2 for size in canvas_size], BACKGROUND)  # H.264 needs even sizes.
            image.paste(picture.resize((width, height), Image.Resampling.NEAREST))
            if panel:
                panel.draw_frame(ImageDraw.Draw(image), frame)
            yield image


def record_video(
    model: BaseAlgorithm,
    env: str | AnyEnv,
    out: FilePath | None = None,
    n_episodes: int = 1,
    seed: int = 0,
    *,
    max_steps: int | None = None,
    fps: float | None = None,
) -> Video:
    """Record greedy episodes, with normalisation and action masks as in :func:`evaluate`.

    :param model: Any SB3 model. For a DQN, each action's Q-value is drawn beside the picture.
    :param env: An id, or an environment or ``VecEnv`` with ``render_mode="rgb_array"``.
    :param out: A .gif or .mp4 file to write.
    :param n_episodes: The number of episodes.
    :param seed: Episode i is reset with ``seed + i``.
    :param max_steps: Stop each episode after this many steps.
    :param fps: Frames per second. By default the environment's ``render_fps``.
    """
    if out is not None:
        _check_video_path(out)
    if fps is not None and not 0.1 <= fps <= 1000:
        raise ValueError(f"fps={fps!r} must be between 0.1 and 1000.")
    with ExitStack() as stack:
        built = env
        if isinstance(built, str):
            built = stack.enter_context(closing(make_eval_env("plain", built, render_mode="rgb_array")))
        if built.render_mode != "rgb_array":
            raise ValueError(f"Recording requires render_mode='rgb_array', got {built.render_mode!r}.")
        if max_steps is not None:  # Stopping there was requested.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*evaluation episodes")
        metadata: dict[str, Any] = built.metadata
        video = Video(fps or metadata.get("render_fps") or DEFAULT_FPS)
        if isinstance(model, DQN):
            video.action_names = _get_action_names(built)
        for index in range(check_integer("n_episodes", n_episodes)):
            _record_episode(video, model, built, seed + index, max_steps)
    if out is not None:
        video.save(out)
    return video


def _check_video_path(out: FilePath) -> Path:
    out = Path(out).expanduser()
    if out.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"out={str(out)!r} must end in .gif or .mp4.")
    if out.suffix.lower() == ".mp4":
        require_extra("video", "Writing an MP4", "av")
    check_output(out, "video")
    return out


def _record_episode(video: Video, model: BaseAlgorithm, env: AnyEnv, seed: int, max_steps: int | None) -> None:
    first_index = len(video.frames)

    def add_frame(observations: Any, masks: np.ndarray | None, actions: np.ndarray) -> None:
        q_values, action = None, 0
        if isinstance(model, DQN):
            q_values = np.where(True if masks is None else masks[0], _predict_q_values(model, observations)[0], -np.inf)
            action = int(actions[0] - env.action_space.start)  # type: ignore[attr-defined]
        caption = f"Q-values, seed {seed}, step {len(video.frames) - first_index:,}"
        video.frames.append(Frame(*_render_picture(env), caption, q_values, action))

    video.episodes.append(result := run_episode(model, env, seed, max_steps, add_frame))
    if not isinstance(env, VecEnv):  # A VecEnv has already reset.
        caption = f"Return {result.episode_return:,.5g} in {result.length:,} steps"
        video.frames.append(Frame(*_render_picture(env), caption))


def _predict_q_values(model: DQN, observations: Any) -> np.ndarray:
    if isinstance(model, LessonDQN):
        return model.q_values(observations)
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).detach().cpu().numpy()


def _render_picture(env: AnyEnv) -> tuple[bytes, tuple[int, int]]:
    """Return the compressed RGB picture of the current state, and its size."""
    try:
        pixels: Any = env.get_images()[0] if isinstance(env, VecEnv) else env.render()
    except gym.error.DependencyNotInstalled as error:
        advice = f"Run: {format_install_command('video')}" if "pygame" in str(error) else str(error)
        raise ModuleNotFoundError(f"The environment's renderer is not installed. {advice}") from error
    except NotImplementedError:
        pixels = None
    if np.ndim(pixels) not in (2, 3):
        raise ValueError(f"render() must return an image with render_mode='rgb_array', got {pixels!r:.80}.")
    pixels = np.atleast_3d(pixels)
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:  # Matplotlib's convention.
        pixels = pixels * 255
    height, width, _ = pixels.shape
    rgb = np.broadcast_to(pixels[..., :3], (height, width, 3)).astype(np.uint8)
    return zlib.compress(rgb.tobytes(), 1), (width, height)


def _get_action_names(env: AnyEnv) -> list[str]:
    """Return ALE's names of the actions, or else their numbers."""
    method = "get_action_meanings"
    if isinstance(env, VecEnv):
        names = env.env_method(method)[0] if env.has_attr(method) else getattr(env.unwrapped, "action_meanings", None)
    else:
        names = env.get_wrapper_attr(method)() if env.has_wrapper_attr(method) else None
    start, count = env.action_space.start, env.action_space.n  # type: ignore[attr-defined]
    return list(names) if names and len(names) == count else [str(start + index) for index in range(count)]


class _QValuePanel:
    """Draw a bar per action, from zero, on one scale for the whole video."""

    def __init__(self, video: Video, left: int) -> None:
        self.names, self.font = video.action_names, ImageFont.load_default(FONT_SIZE)
        values = np.array([frame.q_values for frame in video.frames if frame.q_values is not None])
        finite = values[np.isfinite(values)]
        self.low, self.high = float(finite.min(initial=0)), float(finite.max(initial=0))
        self.height = HEADER_HEIGHT + ROW_HEIGHT * (min(len(self.names), MAX_ACTION_ROWS) + 1) + MARGIN
        self.left, self.right = left + MARGIN, left + PANEL_WIDTH - MARGIN
        self.bar_left = self.left + min(max(map(self.font.getlength, self.names)), PANEL_WIDTH / 2.5) + MARGIN
        self.bar_width = self.right - self.bar_left - self.font.getlength("-0.00000") - MARGIN

    def draw_frame(self, canvas: ImageDraw.ImageDraw, frame: Frame) -> None:
        canvas.text((self.left, MARGIN), frame.caption, TEXT, self.font)
        if frame.q_values is None:
            return
        actions = np.sort(np.argsort(-frame.q_values, kind="stable")[:MAX_ACTION_ROWS])
        for row, action in enumerate(actions):
            value, y = frame.q_values[action], HEADER_HEIGHT + (row + 0.5) * ROW_HEIGHT
            color = CHOSEN_BAR if action == frame.action else TEXT
            canvas.text((self.left, y), self.names[action], color, self.font, "lm")
            canvas.text((self.right, y), "masked" if value == -np.inf else f"{value:#.4g}", color, self.font, "rm")
            if np.isfinite(value):
                start, end = sorted(self._get_x(x) for x in (0, value))
                canvas.rectangle((start, y - 6, end, y + 6), CHOSEN_BAR if action == frame.action else BAR)
        if len(actions) < len(self.names):
            footer = f"The highest {len(actions)} of {len(self.names):,} actions"
            canvas.text((self.left, HEADER_HEIGHT + (len(actions) + 0.5) * ROW_HEIGHT), footer, TEXT, self.font, "lm")

    def _get_x(self, value: float) -> float:
        return self.bar_left + self.bar_width * (value - self.low) / (self.high - self.low or 1)


def _write_gif(images: Iterator[Image.Image], file: BinaryIO, fps: float) -> None:
    """Write the changed region of each image. ``Image.save`` would hold every frame in memory."""
    previous, duration = None, round(1000 / min(fps, MAX_GIF_FPS), -1)
    for image in images:
        if previous is None:
            header, _ = GifImagePlugin.getheader(Image.new("P", image.size), info={"loop": 0, "comment": GENERATOR})
            file.writelines(header)
        box = (ImageChops.difference(image, previous).getbbox() or (0, 0, 1, 1)) if previous else (0, 0, *image.size)
        region = image.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
        file.writelines(GifImagePlugin.getdata(region, box[:2], duration=duration, include_color_table=True))
        previous = image
    file.write(b";")


def _write_mp4(images: Iterator[Image.Image], file: BinaryIO, fps: float) -> None:
    import av

    first = next(images)
    with av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = GENERATOR
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, width=first.width, height=first.height, pix_fmt="yuv420p")
        for image in chain([first], images):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
