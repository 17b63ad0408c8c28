"""The whole engine against the patched transformers model. This needs a build of vLLM for CPUs."""

import base64
import io
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import httpx
import pytest
import torch
import transformers
import vllm
import vllm._custom_ops
from PIL import Image

import mrope
from tests.engines.checkpoints import PROMPTS

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops._C, "cpu_attention_with_kv_cache"), reason="this vLLM has no kernels for CPUs"
)

NEW_TOKENS, CHUNK, BLOCK = 12, 48, 32
STARTUP_SECONDS = 600
TOLERANCE = 1e-4  # Of a log-probability, in fp32.
ENGINE = {
    "dtype": "float32",
    "max_model_len": 1024,
    "enable_chunked_prefill": True,
    "max_num_batched_tokens": CHUNK,
    "max_num_seqs": 4,
    "enable_prefix_caching": True,
    "block_size": BLOCK,
    "kv_cache_memory_bytes": 2**26,
    "skip_mm_profiling": True,
    "enforce_eager": True,
}


def run_engine(folder, options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = vllm.LLM(folder, distributed_executor_backend="uni", **ENGINE | options)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    prompts = [prompt.for_vllm() for prompt in PROMPTS]
    # The first three share their batches, and the last finds its videos in the prefix cache.
    return [
        each for part in (prompts[:-1], prompts[-1:]) for each in llm.generate(part, sampling, use_tqdm=False)
    ]


def greedy(model, inputs):
    """The new tokens and their log-probabilities."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values


def logprobs(result):
    (answer,) = result.outputs
    return torch.tensor(
        [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
    )


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("qwen2_vl", "videorope", {}),
        ("qwen2_5_vl", "interleaved", {}),
        ("qwen2_5_vl", "mhrope", {}),
        ("qwen3_vl", "mrope-i", {}),
        ("qwen3_vl", "chunked-yarn", {}),
        ("qwen3_vl_moe", "hope", {}),
        pytest.param("qwen3_vl", "videorope", {"enforce_eager": False}, id="compiled"),
    ],
)
def test_greedy_decoding_equals_that_of_transformers(saved, family, scheme, options):
    folder = saved(family, scheme)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
        results = fresh_process.submit(run_engine, folder, options).result()
    last = results[-1].prompt_token_ids
    processor = transformers.AutoProcessor.from_pretrained(folder)
    assert processor.video_token_id not in last[results[-1].num_cached_tokens :]
    assert last.count(processor.video_token_id) > 2 * CHUNK

    model, errors = mrope.integrations.from_pretrained(folder), []
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = prompt.for_transformers(processor)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        tokens, expected = greedy(model, inputs)
        assert list(result.outputs[0].token_ids) == tokens
        errors.append(float((logprobs(result) - expected).abs().max()))
    # The same weights on the stock scheme, to show that this comparison can fail.
    stock = transformers.AutoModelForImageTextToText.from_pretrained(saved(family, "stock"))
    gap = float((greedy(stock, inputs)[1] - expected).abs().max())
    print(f"\n{family} on {scheme}: off by {max(errors):.1e}, where the stock scheme is off by {gap:.1e}")
    assert max(errors) < TOLERANCE < gap / 100


def test_vllm_serve_needs_no_option(saved, tmp_path):
    folder, socket = saved("qwen3_vl", "mrope-i"), str(tmp_path / "socket")
    picture = io.BytesIO()
    Image.fromarray(PROMPTS[1].images[0]).save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS}
    request |= {"temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    options = [f"--{key}" if value is True else f"--{key}={value}" for key, value in ENGINE.items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--uds", socket, *options]
    client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=120)
    with subprocess.Popen(command) as server, client:
        try:
            for _ in range(STARTUP_SECONDS):
                assert server.poll() is None
                with suppress(httpx.TransportError):
                    if client.get("/health", timeout=1).is_success:
                        break
                time.sleep(1)
            answer = client.post("/v1/chat/completions", json=request).raise_for_status().json()
        finally:
            server.terminate()

    processor, content[0] = transformers.AutoProcessor.from_pretrained(folder), {"type": "image"}
    text = processor.apply_chat_template(request["messages"], add_generation_prompt=True)
    inputs = PROMPTS[1]._replace(text=text).for_transformers(processor)
    assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    tokens, expected = greedy(mrope.integrations.from_pretrained(folder), inputs)
    (choice,) = answer["choices"]
    assert choice["token_ids"] == tokens
    found = torch.tensor([step["logprob"] for step in choice["logprobs"]["content"]])
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)
