"""The user's images and videos as pictures. They need `mrope[hf]`."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mrope.analysis.formatting import format_error
from mrope.analysis.media import is_image_file, open_video, read_size
from mrope.schemes.files import FilePath, check_source

try:
    import av
    from PIL import Image, ImageOps
except ImportError as error:
    raise ImportError("images and videos need: pip install 'mrope[hf]'") from error

Picture = Image.Image
_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm")
_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def find_files(paths: FilePath | Sequence[FilePath]) -> list[Path]:
    """Files as they are named, and the images and videos at any depth in folders."""
    files: list[Path] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not (folder := Path(os.path.expanduser(path))).is_dir():
            files.append(check_source("an image or a video", path))
            continue
        found = [
            file for file in folder.rglob("[!.]*") if file.suffix.lower() in _IMAGE_SUFFIXES + _VIDEO_SUFFIXES
        ]
        if not found:
            raise ValueError(f"the folder {os.fspath(path)!r} has no images or videos")
        files += sorted(found)
    return files


def read_image(path: FilePath, longest_side: int) -> Picture:
    file = check_source("the image", path)
    try:
        with Image.open(file) as image:
            return _shrunk(ImageOps.exif_transpose(image) or image, longest_side)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {str(file)!r} ({format_error(error)})") from error


def read_video(path: FilePath, fps: float, longest_side: int) -> Iterator[tuple[float, Picture]]:
    """`fps` frames a second, each with its time in seconds, decoded as they are asked for."""
    file, first, size, due = check_source("the video", path), None, None, 0.0
    try:
        with open_video(file) as container:
            for stream in container.streams.video[:1]:
                for index, frame in enumerate(container.decode(stream)):
                    time = index / float(stream.guessed_rate or fps) if frame.time is None else frame.time
                    first = time if first is None else first
                    if time - first >= due:
                        picture = _shrunk(frame.to_image().rotate(frame.rotation, expand=True), longest_side)
                        size = size or picture.size
                        yield time - first, picture.resize(size)
                        due = (math.floor((time - first) * fps) + 1) / fps
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"cannot read the video {str(file)!r} ({format_error(error)})") from error
    if first is None:
        raise ValueError(f"cannot read the video {str(file)!r}: it has no frames")


def sample_pictures(file: Path, most: int, longest_side: int) -> list[Picture]:
    """An image, or a frame for each second of a video. Those of a long video are further apart."""
    if is_image_file(file):
        return [read_image(file, longest_side)]
    try:
        size = read_size(file)
    except ValueError as error:
        raise ValueError(f"{str(file)!r}: {error}") from error
    fps = min(1, most * size.fps / size.frames)
    return [picture for _, picture in read_video(file, fps, longest_side)][:most]


def _shrunk(image: Picture, longest_side: int) -> Picture:
    if image.has_transparency_data:  # Or black text on a transparent background would be lost.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((longest_side, longest_side))
    return image
