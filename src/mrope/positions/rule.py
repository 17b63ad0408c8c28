"""`Rule`: how a model family gives images, video and audio their positions."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from mrope.positions.limits import MAX_POSITION, MAX_SIDE, check_duration
from mrope.spec.numbers import check_int, check_list

VideoTime = Literal["frames", "seconds", "timestamps", "images"]
PatchOrder = Literal["blocks", "rows"]
_MARKER_COUNTS = {"video_markers": 2, "image_markers": 2, "canvas_markers": 5}


def canvas_merge_size(downsample_mode: object) -> int:
    if downsample_mode not in ("4x", "16x"):
        raise ValueError(f"downsample_mode must be '4x' or '16x'; got {downsample_mode!r:.80}")
    return 2 if downsample_mode == "4x" else 4


@dataclass(frozen=True)
class Rule:
    """One token stands for `merge_size` x `merge_size` patches, and `video_time` says what t counts.

    "frames": one step a frame. "seconds": `tokens_per_second` steps a second. "timestamps": each frame is
    placed like an image, and the text between frames tells the time. "images": the same, without that text.
    """

    video_time: VideoTime
    merge_size: int
    image_token_id: int
    video_token_id: int | None
    tokens_per_second: float | None = None
    _: KW_ONLY
    temporal_merge_size: int = 1
    """How many frames of a video's grid become one frame of tokens."""
    patch_order: PatchOrder = "blocks"
    """The tower takes the patches of one token together ("blocks"), or row by row ("rows")."""
    video_markers: tuple[int, int] | None = None
    """The two token ids between which image tokens stand for video."""
    audio_token_id: int | None = None
    """Audio counts like text. Inside a video, it starts where the video starts."""
    seconds_per_chunk: float | None = None
    """A video and its audio alternate in chunks this long; with None, token by token."""
    fractional: bool = False
    """Frame times are not rounded, and positions are float32."""
    tile_side: int | None = None
    """Images and frames come as square tiles this many tokens wide, with no grids and no video token."""
    row_ends: bool = False
    """Each row of an image or a frame has one more token at its end, which is placed as a further column."""
    image_markers: tuple[int, int] | None = None
    """The two token ids between which any token is part of an image. The model generates images too."""
    canvas_markers: tuple[int, int, int, int, int] | None = None
    """The token ids that open and close a picture's thumbnail, open and close a slice, and end a row."""

    def __post_init__(self) -> None:
        for name, known in (("video_time", VideoTime), ("patch_order", PatchOrder)):
            if getattr(self, name) not in get_args(known):
                raise ValueError(f"{name} must be one of {get_args(known)}; got {getattr(self, name)!r}")
        for name in ("merge_size", "temporal_merge_size"):
            vars(self)[name] = check_int(name, getattr(self, name), 1, MAX_SIDE)
        if self.video_time == "seconds":
            vars(self).update(tokens_per_second=check_duration("tokens_per_second", self.tokens_per_second))
        for name in ("tokens_per_second", "audio_token_id"):
            if self.video_time != "seconds" and getattr(self, name) is not None:
                raise ValueError(f"{name} needs video_time='seconds'; got {self.video_time!r}")
        self._check_tiles()
        self._check_tokens()
        self._check_markers()
        self._check_audio()

    @property
    def timing_key(self) -> str:
        """The key under which the family's processor returns each video's seconds per frame."""
        return "second_per_grid_ts" if self.audio_token_id is None else "video_second_per_grid"

    @property
    def places_frames_alone(self) -> bool:
        return self.video_time in ("timestamps", "images")

    @property
    def reads_markers(self) -> bool:
        """Whether it needs the token ids around an image, and not only each token's kind."""
        return bool(self.image_markers or self.canvas_markers)

    @property
    def picture_token_ids(self) -> list[int]:
        return [token for token in (self.image_token_id, self.video_token_id) if token is not None]

    @property
    def steps_per_chunk(self) -> int | None:
        if self.seconds_per_chunk is None or self.tokens_per_second is None:
            return None
        return int(self.tokens_per_second * self.seconds_per_chunk)

    def _check_tiles(self) -> None:
        if self.tile_side is None:
            return
        vars(self).update(tile_side=check_int("tile_side", self.tile_side, 1, MAX_SIDE))
        if (self.video_time, self.video_token_id, self.video_markers) != ("timestamps", None, None):
            raise ValueError(
                "tile_side needs video_time='timestamps', and no video_token_id or video_markers, "
                "since each frame is a tile like any other"
            )

    def _check_tokens(self) -> None:
        names = ["image_token_id"]
        if self.video_token_id is not None or not (self.tile_side or self.image_markers):
            names.append("video_token_id")
        if self.audio_token_id is not None:
            names.append("audio_token_id")
        tokens = {name: check_int(name, getattr(self, name), 0, MAX_POSITION) for name in names}
        if len(set(tokens.values())) < len(tokens):
            raise ValueError(f"the token ids must differ; got {tokens}")
        vars(self).update(tokens)

    def _check_markers(self) -> None:
        for name, count in _MARKER_COUNTS.items():
            if getattr(self, name) is not None:
                markers = check_list(name, getattr(self, name), count, count)
                vars(self)[name] = tuple(check_int(f"each of {name}", n, 0, MAX_POSITION) for n in markers)
        if not isinstance(self.row_ends, bool):
            raise ValueError(f"row_ends must be True or False; got {self.row_ends!r}")
        special = [name for name in (*_MARKER_COUNTS, "tile_side", "row_ends") if getattr(self, name)]
        if len(special) > 1 or (self.reads_markers and self.audio_token_id is not None):
            raise ValueError(
                f"{special[-1]} must be the rule's only special kind of media; got another beside it"
            )
        if self.canvas_markers and self.video_time != "images":
            raise ValueError(f"canvas_markers need video_time='images'; got {self.video_time!r}")

    def _check_audio(self) -> None:
        if not isinstance(self.fractional, bool):
            raise ValueError(f"fractional must be True or False; got {self.fractional!r}")
        if self.audio_token_id is None and (self.fractional or self.seconds_per_chunk is not None):
            raise ValueError("fractional and seconds_per_chunk need an audio_token_id; got None")
        if self.seconds_per_chunk is not None:
            vars(self).update(seconds_per_chunk=check_duration("seconds_per_chunk", self.seconds_per_chunk))
            if not self.steps_per_chunk:
                raise ValueError(
                    f"seconds_per_chunk must last at least one time step; got {self.seconds_per_chunk:g}"
                )
