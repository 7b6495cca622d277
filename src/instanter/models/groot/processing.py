"""Everything between a robot and GR00T's network, for whichever stack trained it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from instanter.errors import CheckpointError, InputError
from instanter.models.groot import layout
from instanter.models.groot.backbone import BackboneSource, QwenConfig, QwenPictures
from instanter.models.groot.config import GrootConfig
from instanter.models.groot.pictures import Pictures, Tower
from instanter.models.groot.prompts import TEXT_TOKENS, Prompts
from instanter.models.groot.settings import Settings
from instanter.models.pipeline import Frames, Observation, Processor
from instanter.robots.frames import Cameras
from instanter.robots.groot.joints import GroupedJoints
from instanter.robots.groot.modalities import Modalities
from instanter.robots.spec import PolicySpec


@dataclass(frozen=True)
class Setup:
    """How a checkpoint was trained to be run for one embodiment, as read from NVIDIA's or LeRobot's files."""

    settings: Settings
    embodiment: str
    slot: int
    modalities: Modalities
    cameras: Cameras
    pictures: Pictures
    joints: GroupedJoints
    backbone: str
    """The Hugging Face id or the path of the tokenizer's folder."""
    templates: tuple[str, ...]
    """The files there that may hold the chat template, in the order in which the stack reads them."""
    formalise: bool
    sees_state: bool = True
    """If not, the network gets zeros."""
    empty_prompt: str = ""
    """What the stack puts in place of an empty prompt."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """For each earlier frame that the stack fills with the current one, that one's name."""
    camera_keys: dict[str, str] = field(default_factory=dict)
    state_keys: dict[str, int] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    origin: dict[str, Any] = field(default_factory=dict)
    """Where all this came from, for `describe`."""


class GrootProcessor(Processor):
    """`qwen` is what `source` gave for N1.7, and `None` for N1.6."""

    token_fields = (layout.FIELDS,)
    spare_columns_are_zero = False

    def __init__(
        self, setup: Setup, config: GrootConfig, source: BackboneSource, qwen: tuple[QwenConfig, QwenPictures] | None
    ) -> None:
        _check_fit(setup, config)
        self._setup, self._config, self._source, self._qwen = setup, config, source, qwen
        self._joints = joints = setup.joints
        self._multiple = multiple = 2 * config.vision.patch
        if qwen is None:
            tower = Tower(multiple, "pillow", 4 * multiple**2, 4096 * multiple**2)
        elif qwen[1].patch_size in (None, config.vision.patch):
            tower = Tower(multiple, "torch", *qwen[1].areas)
        else:
            raise CheckpointError(
                f"{source.find()} is for patches of {qwen[1].patch_size} pixels, "
                f"but the tensors are for {config.vision.patch}"
            )
        self.resizing = setup.pictures.resizing(tower)
        seen = [len(setup.cameras.used) * (height * width // multiple**2) for height, width in self.resizing.canvases]
        self.min_tokens, self.max_tokens = seen[0], seen[-1] + TEXT_TOKENS
        self.spec = PolicySpec(
            cameras=setup.cameras.used,
            joint_names=joints.action_names,
            horizon=joints.horizon,
            state_names=joints.state_names,
            uses_state=setup.sees_state or bool(joints.relative),
            unused_cameras=setup.cameras.unused,
            camera_keys=setup.camera_keys,
            state_keys=setup.state_keys,
            wire_float_range=setup.cameras.float_range or ((0.0, 1.0) if setup.pictures.stack == "LeRobot" else None),
            state_groups=joints.state_groups,
            action_groups=joints.action_groups,
            modalities=setup.modalities.model_dump(mode="json"),
        )

    @cached_property
    def _prompts(self) -> Prompts:
        setup, folder = self._setup, self._source.fetch()
        prompts = Prompts(
            folder,
            templates=setup.templates,
            pictures=len(self.spec.cameras),
            formalise=setup.formalise,
            vocabulary=self._config.vocabulary,
        )
        if self._qwen is not None:
            self._check_backbone(prompts.picture_id, *self._qwen)
        return prompts

    def prepare(self) -> None:
        _ = self._prompts

    def encode(self, images: Mapping[str, Any], prompt: str | None, state: Any) -> Observation:
        return self.begin(images, prompt, state)[1]()

    def begin(
        self, images: Mapping[str, Any], prompt: str | None, state: Any
    ) -> tuple[Frames, Callable[[], Observation]]:
        if isinstance(images, Mapping) and not all(name in images for name in self.spec.cameras):
            images = self._completed(images)
        frames = self._setup.cameras.frames(images)
        shapes = (self.resizing.shape(*frame.shape[:2]) for frame in frames)
        grids = [(height // self._multiple, width // self._multiple) for height, width in shapes]
        return frames, partial(self._observation, frames, grids, prompt, state)

    def decode(self, actions: np.ndarray, observation: Observation) -> np.ndarray:
        assert observation.anchor is not None
        return self._joints.decode(actions, observation.anchor)

    def encode_actions(self, actions: np.ndarray, observation: Observation) -> np.ndarray:
        assert observation.anchor is not None
        return self._joints.encode_actions(actions, observation.anchor)

    def action_ranges(self) -> np.ndarray | None:
        return self._joints.action_ranges()

    def state_places(self, state: Any) -> np.ndarray | None:
        return self._joints.state_places(state)

    def describe(self) -> dict[str, Any]:
        setup, spec, folder = self._setup, self.spec, self._source.find()
        return {
            **setup.origin,
            "embodiment": setup.embodiment,
            "embodiment_id": setup.slot,
            "cameras": list(spec.cameras),
            "unused_inputs": [*spec.unused_cameras, *([] if spec.uses_state else ["state"])],
            "state": list(spec.state_names),
            "joints": list(spec.joint_names),
            "relative_joints": [spec.joint_names[column] for column in self._joints.relative],
            "horizon": spec.horizon,
            "statistics": {"source": setup.origin["statistics"], **self._joints.describe()},
            "conventions": {
                "stack": setup.pictures.stack,
                **setup.pictures.describe(),
                "formalize_language": setup.formalise,
                "max_tokens": self.max_tokens,
                "float_range": setup.cameras.float_range and list(setup.cameras.float_range),
            },
            "tokenizer": str(folder) if folder else f"{self._source.name} (not found on this machine)",
        }

    def _completed(self, images: Mapping[str, Any]) -> Mapping[str, Any]:
        stand_ins = self._setup.stand_ins
        if {name for name in self.spec.cameras if name not in images} != stand_ins.keys():
            past = any("@" in name for name in self.spec.cameras)
            hint = '. A name such as "wrist@-15" is that camera\'s frame of 15 steps ago' if past else ""
            raise InputError(f"expected the cameras {list(self.spec.cameras)}, got {list(images)}{hint}")
        return {**images, **{name: images[current] for name, current in stand_ins.items()}}

    def _observation(self, frames: Frames, grids: list[tuple[int, int]], prompt: str | None, state: Any) -> Observation:
        if not isinstance(prompt, str):
            found = "none" if prompt is None else f"{type(prompt).__name__} {prompt!r:.60}"
            raise InputError(f"this policy needs a prompt as a string, got {found}")
        joints = self._joints
        if state is None and not self.spec.uses_state:
            state = np.zeros(len(joints.state_names))
        encoded, anchor = joints.encode(state)
        padded = np.zeros(self._config.state_width, np.float32)
        if self._setup.sees_state:
            padded.reshape(len(encoded), -1)[:, : joints.encoded_width] = encoded
        return Observation(frames, self._prompts.table(str(prompt) or self._setup.empty_prompt, grids), padded, anchor)

    def _check_backbone(self, picture_id: int, used: QwenConfig, pictures: QwenPictures) -> None:
        """Its configs may have been downloaded only now, after the released values stood in for them."""
        config, found = self._source.qwen_settings()
        if config.image_token_id not in (None, picture_id):
            raise CheckpointError(
                f"in {self._source.find()}, config.json has the image token {config.image_token_id} "
                f"and the tokenizer {picture_id}"
            )
        vision, built = config.vision_config, self._config.vision
        if (config.text_config, found.areas, vision.num_heads) != (
            used.text_config,
            pictures.areas,
            built.heads,
        ) or vision.deepstack_visual_indexes not in (None, getattr(built, "taps", None)):
            raise CheckpointError(
                f"{self._source.name} is now downloaded, and its configs differ from those assumed; load again"
            )


def _check_fit(setup: Setup, config: GrootConfig) -> None:
    joints, moments = setup.joints, setup.settings.state_history_length
    robot = f"the embodiment {setup.embodiment!r}"
    if len(joints.moments) != moments:
        raise CheckpointError(f"{robot} has a state of {len(joints.moments)} moments, but the network takes {moments}")
    for what, needed, room in (
        ("values of state", joints.encoded_width, config.state_width // moments),
        ("joints", len(joints.action_names), config.action_width),
        ("steps in a chunk", joints.horizon, config.horizon),
    ):
        if needed > room:
            raise CheckpointError(f"{robot} has {needed} {what}, but the network has room for {room}")
