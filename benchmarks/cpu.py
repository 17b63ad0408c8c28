"""The Numba kernels against transformers, `torch.compile` and ONNX Runtime: `python -m benchmarks.cpu`."""

import argparse
import itertools
import statistics
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import torch
from matplotlib.figure import Figure
from onnx import TensorProto, helper, numpy_helper

from benchmarks.contenders import SHAPES, Case, Cell
from benchmarks.timing import equalize_memory, markdown_table, race
from mrope import Rope

TEXT_SHAPES = ("Qwen3-VL-8B", "Qwen2.5-VL-7B")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
START_UP = """
import time, torch
start = time.perf_counter()
import mrope
x = torch.ones(1, 1, 1, 128)
mrope.Rope(mrope.Spec.plain(128))(x, x, torch.ones(1, 1, 1, dtype=torch.long))
print(time.perf_counter() - start)
"""


def against_pytorch(shapes, lengths):
    rows, ratios = [], []
    for shape, dtype, normed, backward in itertools.product(shapes, DTYPES, (False, True), (False, True)):
        cells = [Cell(shape, tokens, DTYPES[dtype], normed, backward) for tokens in lengths]
        rows.append([shape, dtype, cells[0].work])
        for cell in cells:
            case = Case(cell, "cpu")
            times = race({name: case.work(getattr(case, name)()) for name in ("mrope", "eager", "compiled")})
            ratios.append(min(times["eager"], times["compiled"]) / times["mrope"])
            rows[-1].append(f"{ratios[-1]:.1f}x ({times['mrope'] * 1e6:,.{int(cell.tokens == 1)}f} µs)")
        print(*rows[-1], sep="  ", file=sys.stderr)
    print("Speed-up over the faster of eager and compiled, and our time. Target: 2.2x each, 4x on average.\n")
    print(markdown_table(["Shape", "dtype", "Work", *(f"{n:,}" for n in lengths)], rows))
    mean, short = statistics.geometric_mean(ratios), sum(ratio < 2.2 for ratio in ratios)
    print(f"\nGeometric mean {mean:.2f}x, lowest {min(ratios):.2f}x, {short} of {len(ratios)} under 2.2x.\n")
    return [ratios[column :: len(lengths)] for column in range(len(lengths))]


def chart(lengths, columns, path):
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "tokens", "ylabel": "speed-up over the faster peer"})
    for place, ratios in enumerate(columns):
        axes.plot(place + np.linspace(-0.25, 0.25, len(ratios)), ratios, "o", color="#0072B2", markersize=4)
    axes.axhline(2, color="grey", linestyle="--", linewidth=1, label="twice as fast")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=130)


def onnx_runtime(case):
    """Its operator on q and on k, with inputs and outputs bound beforehand so that nothing is allocated."""
    import onnxruntime

    spec = case.spec
    rows = max(int(case.ids.max()) + 1, case.cell.tokens)  # it refuses a cache shorter than the sequence
    angles = torch.arange(rows)[:, None] * torch.tensor(spec.frequencies, dtype=torch.float64)
    caches = [
        numpy_helper.from_array(getattr(angles, name)().float().numpy(), name) for name in ("cos", "sin")
    ]
    layout = {"mrope_section": [spec.axes.count(axis) for axis in range(3)], "mrope_layout": spec.axes[1]}
    nodes = [
        helper.make_node(
            "MRotaryEmbedding",
            [x, "ids", "cos", "sin"],
            [f"{x}_out"],
            domain="com.microsoft",
            num_heads=heads,
            **layout,
        )
        for x, heads in zip("qk", case.heads, strict=True)
    ]
    floats = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("q", "k", "q_out", "k_out")
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, None)
    graph = helper.make_graph(nodes, "rotate", [*floats[:2], ids], floats[2:], caches)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("com.microsoft", 1)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding, outputs = session.io_binding(), [torch.empty_like(x) for x in case.inputs[0]]
    binding.bind_cpu_input("ids", case.ids.numpy())
    for name, x, out in zip("qk", case.inputs[0], outputs, strict=True):
        binding.bind_cpu_input(name, x.flatten(2).numpy())
        binding.bind_ortvalue_output(
            f"{name}_out", onnxruntime.OrtValue.ortvalue_from_numpy(out.flatten(2).numpy())
        )

    def rotate(q, k):
        session.run_with_iobinding(binding)
        return outputs

    return rotate


def in_place(lengths):
    rows = []
    for shape, dtype, tokens in itertools.product(TEXT_SHAPES, DTYPES, [n for n in lengths if n >= 256]):
        case = Case(Cell(shape, tokens, DTYPES[dtype]), "cpu")
        times = race({"mrope": case.work(case.mrope(inplace=True)), "copy": case.copy()})
        # Timed apart: each runtime's threads spin for a while after its turn, and would slow the other's.
        has_peer = dtype == "fp32" and find_spec("onnxruntime")
        onnx = race({"onnx": case.work(onnx_runtime(case))})["onnx"] if has_peer else None
        ours = times["mrope"]
        rows.append(
            [
                shape,
                dtype,
                f"{tokens:,}",
                f"{ours * 1e6:,.0f}",
                f"{onnx / ours:.1f}x" if onnx else "",
                f"{ours / times['copy']:.2f}",
            ]
        )
    print("In place. Targets: 2x ONNX Runtime, and at 16,384 tokens at most 1.25 of the time of copy_.\n")
    print(
        markdown_table(
            ["Shape", "dtype", "Tokens", "µs", "Speed-up over ONNX Runtime", "Time / copy_"], rows
        ),
        "\n",
    )


def beside_a_copy():
    rows = []
    for shape in TEXT_SHAPES:
        case = Case(Cell(shape, 2048, torch.bfloat16, normed=True), "cpu")
        times = race({"mrope": case.work(case.mrope()), "copy": case.copy()}, 3)
        ratio = times["mrope"] / times["copy"]
        rows.append([shape, *(f"{seconds * 1e6:,.0f}" for seconds in times.values()), f"{ratio:.2f}"])
    print("Norm + rotate of 2,048 tokens in bf16. Target: at most 1.5 of the time of copy_.\n")
    print(markdown_table(["Shape", "µs", "copy_, µs", "Time / copy_"], rows), "\n")


def kept_for_backward():
    def kept(rotate, case):
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            rotate(*case.inputs[0])
        return f"{sum(storages.values()) / case.nbytes:.2f}"

    cases = [
        Case(Cell(shape, 2048, torch.bfloat16, normed, True), "cpu")
        for shape in TEXT_SHAPES
        for normed in (False, True)
    ]
    rows = [
        [case.cell.shape, case.cell.work, kept(case.mrope(), case), kept(case.eager(), case)]
        for case in cases
    ]
    print(
        "Bytes kept for backward over those of q and k, bf16. Target: the table alone; 1.1 with the norm.\n"
    )
    print(markdown_table(["Shape", "Work", "mrope", "transformers"], rows), "\n")


def start_up():
    runs = [float(subprocess.check_output([sys.executable, "-c", START_UP])) for _ in range(5)]
    print(f"Import and first call, warm cache: {statistics.median(runs):.2f} s over torch's. Target: 1 s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=[*TEXT_SHAPES, "vision 72"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 256, 2048, 16_384])
    parser.add_argument("--plot", help="a picture of the speed-ups goes here")
    parser.add_argument(
        "--default-allocator", action="store_true", help="time that table alone, with our pool"
    )
    arguments = parser.parse_args()
    if not arguments.default_allocator:
        equalize_memory()
    kernel = Rope(SHAPES["vision 72"][0]).kernel(torch.ones(1))
    print(f"{kernel} kernel, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    if arguments.shapes:
        columns = against_pytorch(arguments.shapes, arguments.tokens)
        if arguments.plot:
            chart(arguments.tokens, columns, arguments.plot)
    if arguments.default_allocator:
        return
    beside_a_copy()
    in_place(arguments.tokens)
    kept_for_backward()
    start_up()


if __name__ == "__main__":
    main()
