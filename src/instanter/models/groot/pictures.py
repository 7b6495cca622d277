"""From the image settings that GR00T's stacks save to the resizing that they mean."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from instanter.errors import CheckpointError
from instanter.robots.groot.modalities import Strict
from instanter.robots.groot.pictures import GrootPictures, SquashedPictures
from instanter.robots.resizing import Resizing, Shape

Pixels = Annotated[int, Field(strict=True, gt=0, le=4096)]
Fraction = Annotated[float, Field(strict=True, gt=0, le=1)]


class Tower(NamedTuple):
    """How the backbone's own processor then brings a picture to whole tokens."""

    multiple: int
    bicubic: Literal["pillow", "torch"]
    least_pixels: int
    most_pixels: int


class PictureSettings(Strict):
    """The fields that NVIDIA's processor and LeRobot's step share, with LeRobot's defaults."""

    use_albumentations: bool = False
    letter_box_transform: bool = False
    image_target_size: tuple[Pixels, Pixels] | None = None
    image_crop_size: tuple[Pixels, Pixels] | None = None
    shortest_image_edge: Pixels | None = None
    crop_fraction: Fraction | None = None


class Pictures(NamedTuple):
    settings: PictureSettings
    stack: Literal["NVIDIA", "LeRobot"]
    letterbox: bool
    path: Path
    """The file that holds `settings`."""

    def resizing(self, tower: Tower) -> Resizing:
        settings, shared = self.settings, {**tower._asdict(), "letterbox": self.letterbox}
        if self.stack == "LeRobot":  # Without a size it leaves frames as they are.
            self._size("image_target_size")
        if settings.use_albumentations:
            return GrootPictures(**shared, short_side=self._edge(), crop_fraction=self._fraction())
        size = self._size("image_target_size")
        if self.stack == "NVIDIA":
            crop = self._size("image_crop_size")
            return SquashedPictures(**shared, filter="bilinear", squashed=size, crop=crop, size=size)
        edge, kept = self._edge(), max(1, round(self._edge() * self._fraction()))
        return SquashedPictures(**shared, filter="bicubic", squashed=(edge, edge), crop=(kept, kept), size=size)

    def describe(self) -> dict[str, Any]:
        fields = set(PictureSettings.model_fields) - {"letter_box_transform"}
        return {"letterbox": self.letterbox, **self.settings.model_dump(mode="json", include=fields)}

    def _edge(self) -> int:
        return self.settings.shortest_image_edge or self._size("image_target_size")[0]

    def _fraction(self) -> float:
        if self.settings.crop_fraction is not None:
            return self.settings.crop_fraction
        if self.stack == "LeRobot" and self.settings.image_crop_size is None:
            return 1
        return self._size("image_crop_size")[0] / self._size("image_target_size")[0]

    def _size(self, field: str) -> Shape:
        if (size := getattr(self.settings, field)) is None:
            raise CheckpointError(f"{self.path}: these image settings need {field}, which is not set")
        return size
