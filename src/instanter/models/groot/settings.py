"""What a GR00T model's `config.json` says about the network that its tensors cannot."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from instanter.checkpoints.files import read_object
from instanter.errors import CheckpointError
from instanter.models.groot.config import Sight
from instanter.robots.groot.modalities import Strict

Version = Literal["groot", "groot_n17"]
Count = Annotated[int, Field(strict=True, gt=0)]

EAGLE, COSMOS = "nvidia/Eagle-Block2A-2B-v2", "nvidia/Cosmos-Reason2-2B"
_VERSIONS: dict[str, Version] = {"Gr00tN1d6": "groot", "Gr00tN1d7": "groot_n17"}
_SWITCHES = (
    *("use_albumentations", "use_albumentations_transforms", "use_mean_std", "use_percentiles", "use_relative_action"),
    *("use_cache", "use_flash_attention", "use_vl_self_attention"),
)
"""The `use_` fields that upstream's network does not read. The processor's own file governs processing."""


class Transformer(Strict):
    """The defaults are those of upstream's class, not the released values."""

    num_attention_heads: Count = 8
    attention_head_dim: Count | None = None
    num_layers: Annotated[int, Field(strict=True, ge=0)] | None = None
    interleave_self_attention: bool = False
    positional_embeddings: None = Field(default="sinusoidal", validate_default=True)  # type: ignore[assignment]
    norm_type: Literal["ada_norm"] = "ada_norm"
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    attention_bias: Literal[True] = True
    norm_elementwise_affine: Literal[False] = False
    norm_eps: Annotated[float, Field(ge=1e-5, le=1e-5)] = 1e-5
    # These change nothing at inference, or show in the tensors.
    output_dim: Any = None
    dropout: Any = None
    final_dropout: Any = None
    upcast_attention: Any = None
    compute_dtype: Any = None
    num_embeds_ada_norm: Any = None
    max_num_positional_embeddings: Any = None


class Settings(BaseModel):
    """Upstream leaves out the fields that were never set. `None` leaves a size to the tensors."""

    model_config = ConfigDict(extra="allow", frozen=True, protected_namespaces=())

    model_type: Literal["Gr00tN1d6", "Gr00tN1d7"]
    model_name: str | None = None
    select_layer: Count | None = None
    action_horizon: Count | None = None
    state_history_length: Count = 1
    num_inference_timesteps: Count = 4
    num_timestep_buckets: Count = 1000
    add_pos_embed: bool = True
    use_vlln: bool = True
    use_alternate_vl_dit: bool = True
    attend_text_every_n_blocks: Count = 2
    diffusion_model_cfg: Transformer = Transformer(
        num_attention_heads=32, interleave_self_attention=True, positional_embeddings=None
    )
    vl_self_attention_cfg: Transformer | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_an_empty_refiner(cls, data: dict[str, Any]) -> dict[str, Any]:
        refiner = data.get("vl_self_attention_cfg")
        empty = isinstance(refiner, dict) and not refiner.get("num_layers")
        return data | {"vl_self_attention_cfg": None} if empty else data

    @model_validator(mode="after")
    def _implemented(self) -> Self:
        extras = self.model_extra or {}
        if unknown := [key for key, on in extras.items() if on and key.startswith("use_") and key not in _SWITCHES]:
            raise ValueError(f"it switches on {unknown}, which is not implemented")
        if self.use_alternate_vl_dit and not self.diffusion_model_cfg.interleave_self_attention:
            raise ValueError("use_alternate_vl_dit needs interleave_self_attention in diffusion_model_cfg")
        if self.version == "groot" and self.backbone != EAGLE:
            raise ValueError(f"model_name is {self.model_name!r}, and N1.6 is implemented only on {EAGLE}")
        return self

    @property
    def version(self) -> Version:
        return _VERSIONS[self.model_type]

    @property
    def backbone(self) -> str:
        """The model that holds the tokenizer: a Hugging Face id or a path."""
        return self.model_name or (EAGLE if self.version == "groot" else COSMOS)

    @property
    def horizon(self) -> int:
        return self.action_horizon or (16 if self.version == "groot" else 40)

    def sights(self, depth: int) -> tuple[Sight, ...]:
        def sight(index: int) -> Sight:
            if index % 2 and self.diffusion_model_cfg.interleave_self_attention:
                return "self"
            if not self.use_alternate_vl_dit:
                return "all"
            return "pictures" if index % (2 * self.attend_text_every_n_blocks) else "text"

        return tuple(map(sight, range(depth)))


def detect_version(folder: Path) -> Version | None:
    """Which GR00T the folder's config names, if any. An earlier one raises `CheckpointError`."""
    path = folder / "config.json"
    saved = read_object(path) if path.is_file() else {}
    kind = str(saved.get("type") or saved.get("model_type"))
    # LeRobot 0.5 and before saved N1.5 under the same type.
    if kind.startswith("gr00t_n1") or (kind == "groot" and saved.get("tokenizer_assets_repo")):
        raise CheckpointError(f"{folder} holds GR00T N1 or N1.5, which is not implemented; N1.6 and N1.7 are")
    return "groot_n17" if kind == "groot" else _VERSIONS.get(kind)
