"""The size of an image or video file, and the patch grid that a model's processor makes of that size."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mrope.analysis.formatting import format_error
from mrope.schemes.releases import require_transformers
from mrope.schemes.sources import Checkpoint

_USE_GRID = "give a checkpoint that has its processor's files, or sizes in tokens such as grid:9x16"
# Normalizing changes no size, and fails on the meta device once the user has set a default device.
_SIZES_ONLY = {"input_data_format": "channels_first", "do_rescale": False, "do_normalize": False}


@dataclass(frozen=True)
class MediaSize:
    """A size in pixels. An image has no frames."""

    width: int
    height: int
    frames: int = 0
    fps: float = 0.0


@dataclass(frozen=True)
class SampledVideo:
    """A video's (t, h, w) in patches, the seconds that each t stands for, and the time at its middle."""

    grid: list[int]
    seconds: float
    stamps: list[float]


def read_size(path: Path) -> MediaSize:
    """Only headers are read, and a video's packets where its header does not count them."""
    require_transformers()
    try:
        import av
        from PIL import ExifTags, Image  # type: ignore[import-untyped, unused-ignore]  # Typed from 10.3.
    except ImportError as error:
        raise ImportError("image and video files need: pip install 'mrope[hf]'") from error
    try:
        if is_image_file(path):
            with Image.open(path) as image:
                sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                return MediaSize(image.height, image.width) if sideways else MediaSize(*image.size)
        with open_video(path) as container:
            for stream in container.streams.video[:1]:
                frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
                codec, rate = stream.codec_context, stream.average_rate or stream.guessed_rate
                if frames and rate and codec is not None and codec.width:
                    return MediaSize(codec.width, codec.height, frames, float(rate))
    except (OSError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise ValueError(f"the file is no image or video that can be read ({format_error(error)})") from error
    raise ValueError("the file has no video frames")


def is_image_file(path: Path) -> bool:
    from PIL import Image  # type: ignore[import-untyped, unused-ignore]

    return path.suffix.lower() in Image.registered_extensions().keys() - {".mpg", ".mpeg"}


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """FFmpeg would follow a playlist to other files or hosts, so it gets this file and no protocol."""
    import av

    with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
        yield container


class Processor:
    """Runs the model's own processor on the meta device, where tensors have shapes and no pixels."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def image_grid(self, image: MediaSize) -> list[int]:
        processor = self._images
        with _processor_errors():
            outputs = processor(_blank(3, image.height, image.width), **_SIZES_ONLY)
        grid: list[int] = outputs["image_grid_thw"][0].tolist()
        return grid

    def sample_video(self, video: MediaSize, fps: float) -> SampledVideo:
        processor = self._videos
        from transformers.video_utils import VideoMetadata

        metadata = VideoMetadata(video.frames, video.fps, video.width, video.height, video.frames / video.fps)
        # ERNIE's processor paints timestamps on the frames, which changes no size and needs pixels.
        options: dict[str, Any] = {"draw_on_frames": False} if hasattr(processor, "draw_on_frames") else {}
        family = self._checkpoint.family
        if family and family.frame_pixels:
            options["size"] = _pixel_range(*family.frame_pixels)
        with _processor_errors():
            outputs = processor(
                _blank(video.frames, 3, video.height, video.width),
                video_metadata=metadata,
                fps=fps,
                do_sample_frames=True,
                return_metadata=True,
                **_SIZES_ONLY,
                **options,
            )
        metadata, depth = outputs["video_metadata"][0], processor.temporal_patch_size
        times = [int(index) / video.fps for index in metadata.frames_indices]
        stamps = [(times[at] + times[at : at + depth][-1]) / 2 for at in range(0, len(times), depth)]
        # The Omni processors go by the rate that was asked for, and the others by the one that came out.
        rate = fps if family and family.has_audio else metadata.sampled_fps
        return SampledVideo(outputs["video_grid_thw"][0].tolist(), depth / rate, stamps)

    @cached_property
    def _images(self) -> Any:
        return self._load("image", "AutoImageProcessor")

    @cached_property
    def _videos(self) -> Any:
        return self._load("video", "AutoVideoProcessor")

    def _load(self, kind: str, auto: str) -> Any:
        checkpoint, transformers = self._checkpoint, require_transformers()
        if checkpoint.preset and kind in checkpoint.preset.processors:
            name, patch_size, fewest, most = checkpoint.preset.processors[kind]
            return getattr(transformers, name)(patch_size=patch_size, size=_pixel_range(fewest, most))
        if checkpoint.home is None:
            raise ValueError(f"this model's {kind} processor is not known; {_USE_GRID}")
        try:
            return getattr(transformers, auto).from_pretrained(
                checkpoint.home, revision=checkpoint.revision, trust_remote_code=False
            )
        except Exception as error:  # A missing or broken file shows as one of many errors.
            raise ValueError(
                f"no {kind} processor could be loaded; {_USE_GRID} ({format_error(error)})"
            ) from error


def _pixel_range(fewest: int, most: int) -> dict[str, int]:
    """transformers calls these areas edges."""
    return {"shortest_edge": fewest, "longest_edge": most}


def _blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="meta")


@contextmanager
def _processor_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"the model's processor refuses it ({format_error(error)})") from error
