"""The independent truth: transformers and PEFT, one sample at a time."""

import types

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def save_random_adapter(model_folder, folder, targets="all-linear", rank=4, alpha=12):
    """B is not zero, or every gradient of A would be."""
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder)
    return str(folder)


class Reference:
    def __init__(self, model_folder, adapter_folder=None):
        self.model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
        if adapter_folder:
            self.model = PeftModel.from_pretrained(self.model, adapter_folder, is_trainable=True)

    def parameters(self):
        return {
            name.removeprefix("base_model.model.").replace(".default.", "."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def gradients(self):
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters().items()}

    def output(self, sample):
        """The fields of rm.Output, in the graph."""
        result = self.model(input_ids=torch.tensor(sample.tokens)[None], output_hidden_states=True, use_cache=False)
        logits = result.logits[0]
        logprobs = (logits / sample.temperature).log_softmax(-1)
        picked = None
        if sample.targets is not None:
            targets = torch.tensor(sample.targets).reshape(len(logits), -1)
            picked = (logprobs.gather(1, targets.clamp(min=0)) * (targets != -100)).reshape(sample.targets.shape)
        top = logprobs.topk(sample.top_k)
        return types.SimpleNamespace(
            logprobs=picked,
            top_k_tokens=top.indices if sample.top_k else None,
            top_k_logprobs=top.values if sample.top_k else None,
            logits=logits if sample.logits else None,
            hidden=result.hidden_states[-1][0] if sample.hidden else None,
            entropy=-(logprobs.exp() * logprobs).sum(-1) if sample.entropy else None,
        )

    def cross_entropy(self, samples):
        weights = [np.float32(1) if sample.weights is None else sample.weights for sample in samples]
        return sum(-(torch.tensor(w) * self.output(s).logprobs).sum() for s, w in zip(samples, weights, strict=True))
