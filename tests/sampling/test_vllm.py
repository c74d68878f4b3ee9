"""The vLLM client and publishing, against a server on loopback that answers as vLLM's source says."""

import asyncio
import json
import math
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rankmesh as rm


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body):
        if status != 200:
            body = {"error": body if status == 401 else {"message": body, "code": status}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer key":
            return self.answer(401, "Unauthorized")
        self.answer(200, {"data": [{"id": "base", "parent": None, "max_model_len": 300}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("prompt") == [98]:  # it would take for ever, but is dropped when its client hangs up
            self.server.arrived.set()
            self.rfile.read()
            return self.server.dropped.set()
        self.answer(*getattr(self, self.path.removeprefix("/v1/"))(self.server, body))

    def load_lora_adapter(self, server, body):
        if body["lora_name"] in server.adapters:
            return 400, f"The lora adapter '{body['lora_name']}' has already been loaded."
        if sorted(os.listdir(body["lora_path"])) != ["adapter_config.json", "adapter_model.safetensors"]:
            return 404, "No adapter found"
        server.adapters[body["lora_name"]] = body["lora_path"]
        return 200, "Success"

    def unload_lora_adapter(self, server, body):
        return (200, "Success") if server.adapters.pop(body["lora_name"], None) else (404, "It cannot be found.")

    def completions(self, server, body):
        server.asked.append(body)
        if body["prompt"] == [99]:
            server.arrived.set()
            server.go_on.wait()
        if server.busy:
            server.busy -= 1
            return 503, "busy"
        if body["model"] not in ("base", *server.adapters):
            return 404, f"The model `{body['model']}` does not exist."
        if body["n"] > 1 and not body["temperature"]:
            return 400, "n must be 1 when using greedy sampling"
        if len(body["prompt"]) + body["max_tokens"] > 300:
            return 400, "This model's maximum context length is 300 tokens."
        logprob = 12.0 if server.mode.endswith("logits") else -0.5
        if server.mode == "processed_logprobs" and body["top_k"] == 1:
            logprob = math.log(1 / 2) if body["prompt"] == [0] else 0.0  # top-k keeps tokens that tie
        choice = {"text": "", "finish_reason": "stop", "logprobs": {"token_logprobs": [logprob] * 2}}
        tokens = [[(body["seed"] + index) % 97, 2] for index in range(body["n"])]
        return 200, {"choices": [choice | {"token_ids": one if body["return_token_ids"] else None} for one in tokens]}


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(adapters={}, asked=[], busy=0, mode="raw_logprobs")
        server.arrived, server.go_on, server.dropped = (threading.Event() for _ in range(3))
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture(scope="module")
def slot(tiny_model):
    with rm.TrainerRank(tiny_model()) as rank:
        yield rank.lora("policy")


def train(slot):
    slot.forward_backward([rm.Sample.from_completion([3], [4])])
    slot.optim_step(rm.Adam(lr=1e-3))


def test_a_request_in_flight_keeps_its_version_and_old_ones_are_removed(server, slot, tmp_path):
    async def story(policy):
        (old,) = server.adapters
        slow = asyncio.create_task(policy.sample([99]))
        await asyncio.to_thread(server.arrived.wait)
        train(slot)
        (new,) = await policy.sample([5])
        assert len(server.adapters) == 2
        server.go_on.set()
        assert (await slow)[0].version == new.version - 1
        assert (new.tokens[1:], new.logprobs, new.finish_reason) == ([2], [-0.5, -0.5], "stop")
        train(slot)
        await policy.sample([5])
        assert old not in server.adapters and not list(tmp_path.glob(f"*/{old}"))

    with slot.policy(rm.VllmSampler(server.url, folder=tmp_path, api_key="key")) as policy:
        asyncio.run(story(policy))
    assert not server.adapters and not os.listdir(tmp_path)
    neutral = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "logprobs": 0, "stop_token_ids": [2]}
    assert server.asked[-1] | neutral == server.asked[-1]


def test_a_server_that_is_busy_or_was_restarted_loses_nothing(server, slot):
    with slot.policy(rm.VllmSampler(f"{server.url}/v1/", api_key="key")) as policy:
        server.busy, server.adapters = 1, {}
        assert len(policy.sample_sync([5], n=3, temperature=0)) == 3
        assert list(server.adapters) == [server.asked[-1]["model"]]


def test_a_cancelled_request_is_withdrawn(server, slot):
    async def story(policy):
        endless = asyncio.create_task(policy.sample([98]))
        await asyncio.to_thread(server.arrived.wait)
        endless.cancel()
        assert await asyncio.to_thread(server.dropped.wait, 60)

    with slot.policy(rm.VllmSampler(server.url, api_key="key")) as policy:
        asyncio.run(story(policy))


def test_one_sampler_serves_two_policies_with_their_own_seeds_and_the_servers_context(server, slot):
    sampler = rm.VllmSampler(server.url, api_key="key")
    with slot.policy(sampler) as first, slot.policy(sampler) as second:
        zero, again, one = (
            {made.tokens[0] for made in policy.sample_sync([5] * 290, n=4, seed=seed)}
            for policy, seed in [(first, 0), (second, 0), (second, 1)]
        )
        assert zero == again and not zero & one
        assert server.asked[-1]["max_tokens"] == 10
        with pytest.raises(rm.DataError, match="max-model-len"):
            first.sample_sync([5] * 300)


@pytest.mark.parametrize(
    ("mode", "fine", "refused"),
    [("raw_logprobs", "top_p", "temperature"), ("processed_logprobs", "temperature", "top_p")],
)
def test_log_probabilities_of_another_distribution_are_refused(server, slot, mode, fine, refused):
    server.mode = mode
    with slot.policy(rm.VllmSampler(server.url, api_key="key")) as policy:
        policy.sample_sync([5], **{fine: 0.5})
        assert server.asked[-1][fine] == 0.5
        with pytest.raises(rm.ConfigError, match=f"Set {refused}=1"):
            policy.sample_sync([5], **{refused: 0.5})
        with pytest.raises(rm.ConfigError, match="temperature"):
            policy.sample_sync([5], temperature=0.001)


def test_a_wrong_key_address_or_mode_is_told_at_the_start(server, slot):
    server.mode = "raw_logits"
    with pytest.raises(rm.ConfigError, match="logits in place of"):
        slot.policy(rm.VllmSampler(server.url, api_key="key"))
    with pytest.raises(rm.ConfigError, match="401: Unauthorized"):
        slot.policy(rm.VllmSampler(server.url))
    with pytest.raises(rm.ConfigError, match="http://"):
        rm.VllmSampler("127.0.0.1")
