"""PixelEncoder: a small convolutional features extractor for images of any size."""

import math
from typing import cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

MIN_PATCHED_SIZE = 40  # A smaller image is a grid, in which single cells matter.
MAX_FEATURE_MAP_SIZE = 14
INPUT_RMS = 0.15
MIN_RELATIVE_CONTRAST = 0.01  # Of the largest input. It bounds the gain on a nearly static first batch.


def make_convolution(input_shape: th.Size, out_channels: int, kernel_size: int, stride: int) -> nn.Conv2d:
    """Return a convolution that is padded only as far as it must be to read every pixel."""

    def get_padding(size: int) -> int:
        stride_count = max(math.ceil((size - kernel_size) / stride), 0)
        return math.ceil((stride_count * stride + kernel_size - size) / 2)

    channels, height, width = input_shape[-3:]
    return nn.Conv2d(channels, out_channels, kernel_size, stride, (get_padding(height), get_padding(width)))


class PixelEncoder(BaseFeaturesExtractor):
    """Convolutions that reduce a channels-first image to a flat feature map of about 8 x 8 cells.

    For 84 x 84 frames, their (channels, kernel size, stride) are (16, 4, 4), (32, 3, 2) and (16, 3, 1). A small grid
    gets only the last. The policy's ``net_arch`` provides the dense layers.

    The first training batch sets a background image, which is subtracted from every input, and one gain. The network
    thus sees what moves at a fixed contrast, and the range of the inputs does not matter.

    :param channels: The number of channels of the first and the last convolution. Those between have twice as many.
    """

    running_background: th.Tensor  # SB3 copies the buffers named running_* to the target network.
    running_gain: th.Tensor
    running_batch_count: th.Tensor

    def __init__(self, observation_space: spaces.Space, channels: int = 16) -> None:
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) not in (3, 4):
            raise ValueError(
                f"PixelEncoder requires a Box of ([frames,] channels, height, width), got {observation_space}."
            )
        blank = th.zeros(1, *observation_space.shape).flatten(1, -3)
        layers = nn.Sequential()
        if max(blank.shape[2:]) >= MIN_PATCHED_SIZE:
            layers.append(make_convolution(blank.shape, channels, kernel_size=4, stride=4))
        while max((shape := layers(blank).shape)[2:]) > MAX_FEATURE_MAP_SIZE:
            layers.append(make_convolution(shape, 2 * channels, kernel_size=3, stride=2))
        layers.append(make_convolution(shape, channels, kernel_size=3, stride=1))
        super().__init__(observation_space, layers(blank).numel())
        self.convolutions = nn.ModuleList(layers)
        self.register_buffer("running_background", blank)
        self.register_buffer("running_gain", th.tensor(1 / 255))
        self.register_buffer("running_batch_count", th.tensor(0.0))
        self._has_trained = False  # in this process; reading the buffer at every update would synchronise a GPU

    def forward(self, observations: th.Tensor) -> th.Tensor:
        images = observations.flatten(1, -3)
        if self.training and not self._has_trained and th.is_grad_enabled():
            self._has_trained = True
            if self.running_batch_count == 0:
                self._fit_normalization(images.detach())
        first, *others = cast("list[nn.Conv2d]", self.convolutions)
        # This equals first(gain * (images - background)), and saves a pass over the images, the largest tensor.
        weight, stride, padding = first.weight * self.running_gain, first.stride, first.padding
        offset = nn.functional.conv2d(-self.running_background, weight, first.bias, stride, padding)
        features = nn.functional.conv2d(images, weight, None, stride, padding)
        features = features.add_(th.empty_like(features[:1]).copy_(offset)).relu_()  # faster in one memory layout
        for convolution in others:
            features = convolution(features).relu_()
        return features.permute(0, 2, 3, 1).flatten(1)  # with no copy for the buffer's channels-last batches

    def _fit_normalization(self, images: th.Tensor) -> None:
        # Medians, because the few stacks that are padded with zeros would dominate a mean square.
        background = images.median(dim=0, keepdim=True).values
        contrast = (images - background).square().mean(dim=(1, 2, 3)).sqrt().median()
        contrast = contrast.maximum(MIN_RELATIVE_CONTRAST * images.abs().max())
        if contrast > 0:
            self.running_gain.copy_(INPUT_RMS / contrast)
        self.running_background.copy_(background)
        self.running_batch_count += 1
