"""Everything between a robot and the Pi networks, for whichever stack trained them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from instanter.checkpoints.tokenizers import PALIGEMMA, Tokenizer, TokenizerSource
from instanter.errors import CheckpointError, InputError
from instanter.models.pi.config import Backbone, PiConfig
from instanter.models.pi.prompts import PromptFormat
from instanter.models.pipeline import Frames, Observation, Processor
from instanter.models.text import check_unicode
from instanter.robots.frames import Cameras
from instanter.robots.joints import Joints
from instanter.robots.letterbox import Letterbox
from instanter.robots.ranges import action_ranges, state_places
from instanter.robots.spec import PolicySpec

_LONGEST_PIECE = 64
"""More characters than any token has. It bounds the text that is worth tokenising."""


@dataclass(frozen=True)
class Setup:
    """How a checkpoint was trained to be run, as read from a recipe or from LeRobot's files."""

    cameras: Cameras
    letterbox: Letterbox
    joints: Joints
    prompt: PromptFormat
    horizon: int
    steps: int
    default_prompt: str | None = None
    camera_keys: dict[str, str] = field(default_factory=dict)
    state_keys: dict[str, int] = field(default_factory=dict)
    float_frames: bool = False
    """Whether the stack's own clients may send frames as floats from 0 to 1."""
    reset_pose: tuple[float, ...] | None = None
    tokenizer_name: str = PALIGEMMA
    notices: tuple[str, ...] = ()
    origin: dict[str, Any] = field(default_factory=dict)
    """Where all this came from, for `describe`."""


class PaliGemmaProcessor(Processor):
    """What the three models share, which is all but reading their output."""

    def __init__(self, setup: Setup, config: Backbone, tokenizer: TokenizerSource, state_width: int) -> None:
        joints = setup.joints
        self._setup, self._config, self._source, self._state_width = setup, config, tokenizer, state_width
        self.resizing, self.max_tokens = setup.letterbox, setup.prompt.max_tokens
        self.spec = PolicySpec(
            cameras=setup.cameras.used,
            joint_names=joints.action_names,
            horizon=setup.horizon,
            state_names=joints.state_names,
            uses_state=config.variant == "pi0" or setup.prompt.has_state or bool(joints.relative),
            unused_cameras=setup.cameras.unused,
            default_prompt=setup.default_prompt,
            camera_keys=setup.camera_keys,
            state_keys=setup.state_keys,
            wire_float_range=setup.cameras.float_range or ((0.0, 1.0) if setup.float_frames else None),
            reset_pose=setup.reset_pose,
        )

    @property
    def setup(self) -> Setup:
        return self._setup

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._source.open()

    def prepare(self) -> None:
        self._tokenizer.encode("")

    def encode(self, images: Mapping[str, Any], prompt: str | None, state: Any) -> Observation:
        return self.begin(images, prompt, state)[1]()

    def begin(
        self, images: Mapping[str, Any], prompt: str | None, state: Any
    ) -> tuple[Frames, Callable[[], Observation]]:
        frames = self._setup.cameras.frames(images)
        for frame in frames:
            self.resizing.shape(*frame.shape[:2])
        return frames, partial(self._observation, frames, prompt, state)

    def _observation(self, frames: Frames, prompt: str | None, state: Any) -> Observation:
        padded = np.zeros(self._state_width, np.float32)
        if state is None and not self.spec.uses_state:
            normalised, anchor = padded, None
        else:
            normalised, anchor = self._setup.joints.encode(state)
            # Only a model that reads its state from the prompt can have more values than this.
            padded[: len(normalised)] = normalised[: len(padded)]
        return Observation(frames, self._tokens(prompt, normalised), padded, anchor)

    def action_ranges(self) -> np.ndarray | None:
        return action_ranges(self._setup.joints)

    def state_places(self, state: Any) -> np.ndarray | None:
        return state_places(self._setup.joints, state)

    def _tokens(self, prompt: str | None, state: np.ndarray) -> np.ndarray:
        task, limit = self.spec.default_prompt if prompt is None else prompt, self._setup.prompt.max_tokens
        if task is None:
            raise InputError("this policy needs a prompt, got none")
        if not isinstance(task, str):
            raise InputError(f"the prompt must be a string, got {type(task).__name__} {task!r:.60}")
        if len(task) > _LONGEST_PIECE * limit:
            raise InputError(f"the prompt has {len(task)} characters, far past the limit of {limit} tokens")
        check_unicode(task)
        tokens = self._setup.prompt.tokens(self._tokenizer, str(task), state)
        if len(tokens) > limit:
            counted = "with the state" if self._setup.prompt.has_state else "in all"
            raise InputError(
                f"the prompt takes {len(tokens)} tokens {counted}, but this policy's limit is {limit}; shorten it"
            )
        if max(tokens) >= self._config.vocabulary:
            raise InputError(
                f"the prompt gives the token {max(tokens)}, but the embedding table has {self._config.vocabulary} rows"
            )
        return np.array(tokens, np.int32)

    def describe(self) -> dict[str, Any]:
        setup, spec, joints = self._setup, self.spec, self._setup.joints
        tokenizer = self._source.find()
        return {
            **setup.origin,
            "cameras": list(spec.cameras),
            "unused_inputs": [*spec.unused_cameras, *([] if spec.uses_state else ["state"])],
            "state": list(spec.state_names),
            "joints": list(spec.joint_names),
            "relative_joints": [spec.joint_names[column] for column in joints.relative],
            "horizon": spec.horizon,
            "default_prompt": spec.default_prompt,
            "statistics": {
                "source": setup.origin["statistics"],
                "state": joints.state_scaling.describe(),
                "actions": joints.action_scaling.describe(),
            },
            "conventions": {
                **setup.origin["conventions"],
                "adapter": joints.adapter.name,
                "resize": f"{setup.letterbox.filter}, to {setup.letterbox.size}x{setup.letterbox.size}",
                "bars": setup.letterbox.bars,
                "prompt": setup.prompt.style,
                "state_bins": max(len(spec.state_names), setup.prompt.least_bins) * setup.prompt.has_state,
                "max_tokens": setup.prompt.max_tokens,
                "float_range": setup.cameras.float_range and list(setup.cameras.float_range),
            },
            "serving": {
                "camera_keys": spec.camera_keys or "images",
                "state_keys": spec.state_keys or "state",
                "float_range": spec.wire_float_range and list(spec.wire_float_range),
                "reset_pose": spec.reset_pose and list(spec.reset_pose),
            },
            "tokenizer": str(tokenizer) if tokenizer else f"{self._source.name} (not found on this machine)",
        }


class PiProcessor(PaliGemmaProcessor):
    """For Pi0 and Pi0.5."""

    def __init__(self, setup: Setup, config: PiConfig, tokenizer: TokenizerSource) -> None:
        joints = setup.joints
        if len(joints.action_names) > config.action_width:
            raise CheckpointError(
                f"the robot has {len(joints.action_names)} joints, but the network gives only {config.action_width}"
            )
        if config.variant == "pi0" and len(joints.state_names) > config.state_width:
            raise CheckpointError(
                f"the robot's state has {len(joints.state_names)} values, but the network takes {config.state_width}"
            )
        super().__init__(setup, config, tokenizer, config.state_width)

    def decode(self, actions: np.ndarray, observation: Observation) -> np.ndarray:
        return self._setup.joints.decode(actions, observation.anchor)

    def encode_actions(self, actions: np.ndarray, observation: Observation) -> np.ndarray:
        return self._setup.joints.encode_actions(actions, observation.anchor)
