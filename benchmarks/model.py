"""The whole patched model against the stock one: python -m benchmarks.model"""

import argparse
import warnings
from typing import Any

import torch
import transformers
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb

import mrope
from benchmarks.timing import Work, markdown_table, race, wall_clock
from examples import tiny
from mrope.rotary import kernels


def parse_options(description: str | None, *flags: tuple[str, str]) -> argparse.Namespace:
    """The options that the benchmarks of whole models share, and any `flags` of their own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--layers", type=int, default=2, help="text layers, and as many tower blocks")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of tokens")
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    for flag, meaning in flags:
        parser.add_argument(flag, action="store_true", help=meaning)
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    return parser.parse_args()


def build(options: argparse.Namespace) -> tuple[Any, Any]:
    """Stock and patched, on the same weights. The vocabulary is small, so the layers are what is timed."""
    shape = tiny.QWEN3_VL_2B | {"vision": tiny.QWEN3_VL_2B["vision"] | {"depth": options.layers}}
    with options.device:
        stock = tiny.model("qwen3_vl", num_hidden_layers=options.layers, **shape)
    stock.to(options.device, getattr(torch, options.dtype))
    kernel = mrope.Rope(mrope.load(stock.config).text).kernel(stock.lm_head.weight)
    on_gpu = options.device.type == "cuda"
    machine = torch.cuda.get_device_name(options.device) if on_gpu else f"{torch.get_num_threads()} threads"
    print(
        f"Qwen3-VL-2B's shapes, {options.layers} layers, {options.dtype}; {machine}; {kernel} kernel; "
        f"torch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    return stock, mrope.patch(tiny.twin(stock))


def measure(contenders: dict[str, Work], options: argparse.Namespace) -> dict[str, float]:
    """Median milliseconds, the host's share included."""

    def clock(work: Work, calls: int) -> float:
        seconds = wall_clock(work, calls)
        if options.device.type == "cuda":
            seconds += wall_clock(lambda: torch.cuda.synchronize(options.device), 1)
        return seconds

    return {name: 1e3 * seconds for name, seconds in race(contenders, options.seconds, clock).items()}


def prefill(model: Any, inputs: dict[str, torch.Tensor], compiled: bool) -> Work:
    call = torch.compile(model) if compiled else model
    return lambda: call(**inputs, logits_to_keep=1)


def decode(model: Any, inputs: dict[str, torch.Tensor], compiled: bool) -> Work:
    """One step of a decoding loop, which compiles only on a static cache. The step is then undone."""
    length = inputs["input_ids"].shape[1]
    if compiled:
        cache = transformers.StaticCache(model.config, max_cache_len=length + 1)
    else:
        cache = transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in model(**inputs, past_key_values=cache) else "past_key_values"
    ids = mrope.load(model.config).positions(inputs).window(length, length + 1)
    step = {"input_ids": inputs["input_ids"][:, -1:], "position_ids": ids, name: cache}
    call = torch.compile(model) if compiled else model

    def work() -> None:
        call(**step)
        if compiled:
            for layer in cache.layers:
                layer.cumulative_length.fill_(length)
        else:
            cache.crop(-1)

    return work


def generate(model: Any, inputs: dict[str, torch.Tensor], compiled: bool) -> Work:
    """After a short prompt, so that decoding is what is timed."""
    prompt = inputs["input_ids"][:, :2]
    return lambda: model.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)


def share_of_a_layer(stock: Any, tokens: int, options: argparse.Namespace) -> float:
    """What a stock text layer spends on the QK norm and the rotation."""
    decoder = stock.get_decoder()
    layer, attention = decoder.layers[0], decoder.layers[0].self_attn
    states = torch.randn(1, tokens, decoder.config.hidden_size).to(decoder.norm.weight)
    angles = decoder.rotary_emb(states, torch.arange(tokens, device=options.device).expand(3, 1, -1))
    q, k = (
        project(states).unflatten(2, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj)
    )

    def norm_and_rotate() -> None:
        apply_rotary_pos_emb(
            attention.q_norm(q).transpose(1, 2), attention.k_norm(k).transpose(1, 2), *angles
        )

    times = measure(
        {"layer": lambda: layer(states, position_embeddings=angles), "part": norm_and_rotate}, options
    )
    return times["part"] / times["layer"]


@torch.no_grad()
def main() -> None:
    options = parse_options(
        __doc__,
        ("--eager", "leave out torch.compile, which takes minutes"),
        ("--no-kernel", "as on a device that has none, such as a T4 or MPS"),
    )
    if options.no_kernel:
        kernels.select = lambda device, dtype: None
    stock, patched = build(options)
    inputs = tiny.sample(stock, 16, (1, 32 * options.scale, 32), 256 * options.scale - 18)
    tokens, rows = inputs["input_ids"].shape[1], []
    # Both models pass through the same functions. Each gets graphs of its own, for its exact shapes.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.automatic_dynamic_shapes = False
    tasks = {f"prefill of {tokens} tokens, half an image": prefill, "decode a token by hand": decode}
    for compiled in (False,) if options.eager else (False, True):
        for name, task in (tasks if compiled else tasks | {"generate 8 tokens": generate}).items():
            torch.compiler.reset()
            contenders = {"stock": task(stock, inputs, compiled), "ours": task(patched, inputs, compiled)}
            times = measure(contenders, options)
            ratio = times["stock"] / times["ours"]
            mode = "compiled" if compiled else "eager"
            rows.append([name, mode, f"{times['stock']:.2f}", f"{times['ours']:.2f}", f"{ratio:.2f}x"])
    print(markdown_table(["Work", "Both", "Stock, ms", "Patched, ms", "Speed-up"], rows))
    for tokens in (1, 256, 2048):
        share = share_of_a_layer(stock, tokens, options)
        print(f"Norm and rotation of {tokens:,} tokens: {share:.1%} of a layer")


if __name__ == "__main__":
    main()
