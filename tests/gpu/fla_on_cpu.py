"""flash-linear-attention's real entry point and its checks, with its own plain recurrence in place of its kernels."""

import functools
import inspect
import itertools
import warnings

import torch

from tests.gpu.sources import installed


@functools.cache
def _modules():
    modules = {}
    with installed(modules, "fla"), warnings.catch_warnings(action="ignore"):
        from fla.modules.norm.l2norm import l2norm_fwd
        from fla.ops.gated_delta_rule import chunk, naive_recurrent_gated_delta_rule
        from fla.ops.utils.index import prepare_chunk_indices
    signature = inspect.signature(chunk.ChunkGatedDeltaRuleFunction.forward)
    eps = inspect.signature(l2norm_fwd).parameters["eps"].default

    def run(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens, **options):
        assert (q.dtype, g.dtype) == (v.dtype, torch.float32)
        assert initial_state is None or initial_state.dtype == torch.float32
        assert torch.equal(options.pop("cu_seqlens_cpu"), cu_seqlens)
        chunks, expected = options.pop("chunk_indices"), prepare_chunk_indices(cu_seqlens, options.pop("chunk_size"))
        torch.testing.assert_close(chunks, expected)
        if options.pop("use_qk_l2norm_in_kernel"):
            q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt() for x in (q, k))
        assert not any(options.values()), options
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        results = [
            naive_recurrent_gated_delta_rule(
                **{name: x[:, start:stop] for name, x in {"q": q, "k": k, "v": v, "g": g, "beta": beta}.items()},
                scale=scale,
                initial_state=None if initial_state is None else initial_state[index, None],
                output_final_state=True,
            )
            for index, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 1).to(v.dtype), torch.cat(states) if output_final_state else None

    chunk.ChunkGatedDeltaRuleFunction.apply = lambda *arguments: run(**signature.bind(None, *arguments).arguments)
    return modules


def flash_linear_attention():
    return installed(_modules(), "fla")
