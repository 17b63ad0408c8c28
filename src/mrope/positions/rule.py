"""`Rule`: how a model family gives images and video their positions."""

from dataclasses import dataclass
from typing import Literal, get_args

from mrope.positions.limits import MAX_POSITION, MAX_SIDE, duration, integer

VideoTime = Literal["frames", "seconds", "timestamps"]


@dataclass(frozen=True)
class Rule:
    """One token stands for `merge_size` x `merge_size` patches, and `video_time` says what t counts.

    "frames": one step a frame. "seconds": `tokens_per_second` steps a second. "timestamps": each frame is
    placed like an image, and the text between frames tells the time.
    """

    video_time: VideoTime
    merge_size: int
    image_token_id: int
    video_token_id: int
    tokens_per_second: float | None = None

    def __post_init__(self) -> None:
        if self.video_time not in get_args(VideoTime):
            raise ValueError(f"video_time must be one of {get_args(VideoTime)}; got {self.video_time!r}")
        vars(self).update(
            merge_size=integer("merge_size", self.merge_size, 1, MAX_SIDE),
            image_token_id=integer("image_token_id", self.image_token_id, 0, MAX_POSITION),
            video_token_id=integer("video_token_id", self.video_token_id, 0, MAX_POSITION),
        )
        if self.image_token_id == self.video_token_id:
            raise ValueError(f"image_token_id and video_token_id must differ; both are {self.image_token_id}")
        if self.video_time == "seconds":
            vars(self).update(tokens_per_second=duration("tokens_per_second", self.tokens_per_second))
        elif self.tokens_per_second is not None:
            raise ValueError(f"tokens_per_second needs video_time='seconds'; got {self.video_time!r}")
