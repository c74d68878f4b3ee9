"""Tiny random models, made and saved by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 101

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}

VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 2}),
    "llama-bias": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-yarn": (
        "qwen2",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


def save_tiny_model(folder, variant="llama", *, seed=0, dtype=torch.float32, **changes):
    """Norms are not 1 and biases not 0, or their gradients and their placement would be trivially right."""
    family, settings = VARIANTS[variant]
    config = AutoConfig.for_model(family, **(SIZES | settings | changes))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * noise if "norm" in name else 0.2 * noise)
    model.to(dtype).save_pretrained(folder)
    return str(folder)
