"""A model's architecture, parsed from its config: all that the engine and a checkpoint need to know of it."""

from typing import Literal

import msgspec

from rankmesh.spec.boxes import Shape

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


class LinearScaling(msgspec.Struct, frozen=True, tag="linear"):
    factor: float


class Llama3Scaling(msgspec.Struct, frozen=True, tag="llama3"):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


class YarnScaling(msgspec.Struct, frozen=True, tag="yarn"):
    factor: float
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool
    original_positions: int


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


class Projection(msgspec.Struct, frozen=True):
    """A linear map that LoRA can adapt."""

    module: str  # model.layers.0.self_attn.q_proj
    outputs: int
    inputs: int
    bias: bool = False

    @property
    def target(self) -> str:
        return self.module.rpartition(".")[2]


class ModelShape(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model's identity hashes this, less `NOT_IDENTITY`. A new field needs a default that means "as before"."""

    family: Literal["llama", "qwen2", "qwen3"]
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    max_positions: int = 0
    pad_token: int | None = None  # its embedding gets no gradient from being read, as in transformers

    def projections(self, layer: int) -> list[Projection]:
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return [
            Projection(f"{attention}.q_proj", queries, self.hidden, self.qkv_bias),
            Projection(f"{attention}.k_proj", keys, self.hidden, self.qkv_bias),
            Projection(f"{attention}.v_proj", keys, self.hidden, self.qkv_bias),
            Projection(f"{attention}.o_proj", self.hidden, queries, self.output_bias),
            Projection(f"{mlp}.gate_proj", self.intermediate, self.hidden, self.mlp_bias),
            Projection(f"{mlp}.up_proj", self.intermediate, self.hidden, self.mlp_bias),
            Projection(f"{mlp}.down_proj", self.hidden, self.intermediate, self.mlp_bias),
        ]

    def all_projections(self) -> list[Projection]:
        return [projection for layer in range(self.layers) for projection in self.projections(layer)]

    def tensors(self) -> dict[str, Shape]:
        """The whole shape of every weight, by canonical name. A tied head appears once, as the embedding."""
        tensors: dict[str, Shape] = {EMBEDDING: (self.vocab, self.hidden)}
        for layer in range(self.layers):
            prefix = f"model.layers.{layer}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                tensors[f"{prefix}.{norm}.weight"] = (self.hidden,)
            for norm in ("q_norm", "k_norm") if self.qk_norm else ():
                tensors[f"{prefix}.self_attn.{norm}.weight"] = (self.head_size,)
            for projection in self.projections(layer):
                tensors[f"{projection.module}.weight"] = (projection.outputs, projection.inputs)
                if projection.bias:
                    tensors[f"{projection.module}.bias"] = (projection.outputs,)
        tensors[FINAL_NORM] = (self.hidden,)
        if not self.tied_head:
            tensors[HEAD] = (self.vocab, self.hidden)
        return tensors


# People edit these in a config without meaning another model, and no output depends on them.
NOT_IDENTITY = ("max_positions", "pad_token")
