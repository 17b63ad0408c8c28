"""SmolVLM2 as it is, under YaRN, and converted to chunked and to interleaved MRoPE.

Each stage resumes. `python -m benchmarks.trained` runs them all, and needs scikit-image for its photos.
"""

import argparse
import json
import math
import time
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import torch

import mrope
from examples.common import TRAINED, sample_clip
from mrope.analysis.footage import read_image
from mrope.analysis.plots import save
from mrope.evaluation.plot import accuracy
from mrope.experiments.chat import Chat, append_text
from mrope.integrations.hf import tower

MODELS = ("stock", "yarn", "chunked", "interleaved")
CLIPS = ("bigbuckbunny.mp4", "bikes.mp4", "carphone_pristine.mp4")
PHOTOS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "motorcycle_left.png",
    "rocket.jpg",
)
YARN = mrope.YaRN(4, 8192)  # 320 frames take about 25,000 positions.
PLANS = {
    "short": [{"tasks": ["needle", "lookalikes", "order", "place", "reading"], "frames": [8], "trials": 8}],
    "long": [{"frames": [8, 32, 160]}],
    "longest": [{"frames": [8, 320]}],
    "pruned": [{"frames": [8, 32, 160], "prune_video": share} for share in (0.5, 0.75)],
    "stream": [{"frames": [32], "stream_after": 1000}],
}
STAGES = ["perplexity", *PLANS]
DTYPE, STEPS = "float32", 300


def path_of(folder: Path, name: str) -> str:
    return TRAINED if name == "stock" else str(folder / name)


def make(folder: Path, name: str) -> None:
    if name == "stock" or (folder / name).exists():
        return
    if name == "yarn":
        chat = Chat.open(TRAINED, "float32", torch.device("cpu"))
        chat.processor.save_pretrained(folder / name)
        mrope.patch(chat.model, mrope.load(TRAINED).scaled(YARN)).save_pretrained(folder / name)
        return
    began, used = time.perf_counter(), time.process_time()
    result = mrope.convert(TRAINED, name, folder / name, steps=STEPS, dtype=DTYPE, progress=log)
    print(
        f"{result}\n{time.perf_counter() - began:.0f} s, and {time.process_time() - used:.0f} s of CPU time"
    )


def evaluate(folder: Path, names: list[str], plan: list[dict]) -> None:
    models, video = {name: path_of(folder, name) for name in names}, list(map(sample_clip, CLIPS))
    for step in plan:
        options = {"tasks": ["needle"], "trials": 4, "video": video, "dtype": DTYPE} | step
        results = mrope.evaluate(models, folder / "evaluation", **options, progress=log)
        save(accuracy(results), folder / "evaluation/accuracy.png", overwrite=True)


@torch.no_grad()
def perplexity(folder: Path, names: list[str]) -> None:
    """On topics of Python's language reference, and on stock's captions of the photos."""
    features, samples, found = {}, None, {}
    for name in dict.fromkeys(["stock", *names]):
        chat = Chat.open(path_of(folder, name), DTYPE, torch.device("cpu"))
        with tower.remembering(chat.model, features):
            samples = samples or make_samples(chat)
            found[name] = {kind: math.exp(mean_loss(chat, own)) for kind, own in samples.items()}
        print(
            name, {kind: f"{x:.3f} ({x / found['stock'][kind] - 1:+.1%})" for kind, x in found[name].items()}
        )
    (folder / "perplexity.json").write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")


def make_samples(chat: Chat) -> dict[str, list[tuple[dict, int]]]:
    """Inputs, each with the number of tokens at its end that are scored."""
    texts = [chat.tokenize(text) for _, text in sorted(topics.items())]
    samples = {"photos": [], "enlarged photos": []}
    for tokens, count in ((512, 12), (4096, 1)):
        chosen = [ids[:, :tokens] for ids in texts if ids.shape[1] >= tokens][:count]
        samples[f"text of {tokens}"] = [({"input_ids": ids}, tokens - 1) for ids in chosen]
    question = "Describe this image in detail."
    for name in PHOTOS:
        photo = read_image(distribution("scikit-image").locate_file(f"skimage/data/{name}"), 2048)
        content = [{"type": "image", "image": photo}, {"type": "text", "text": question}]
        enlarged = chat.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        kinds = {"photos": chat.encode(question, photo)}
        if name in PHOTOS[:3]:  # Each of these takes up to 17 tiles.
            kinds["enlarged photos"] = dict(enlarged)
        for kind, inputs in kinds.items():
            tokens = chat.model.generate(**inputs, max_new_tokens=64, do_sample=False)
            caption = tokens[:, inputs["input_ids"].shape[1] :]
            samples[kind].append((append_text(inputs, caption), caption.shape[1]))
    return samples


def mean_loss(chat: Chat, samples: list[tuple[dict, int]]) -> float:
    total = 0.0
    for inputs, scored in samples:
        logits = chat.model(**inputs, logits_to_keep=scored + 1).logits[0, :-1].float()
        total += torch.nn.functional.cross_entropy(
            logits, inputs["input_ids"][0, -scored:], reduction="sum"
        ).item()
    return total / sum(scored for _, scored in samples)


def log(done: int, total: int, latest: str) -> None:
    print(f"{time.strftime('%X')} {done}/{total} {latest}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("mrope-trained"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    for name in args.models:
        make(args.out, name)
    for stage in args.stages:
        if stage == "perplexity":
            perplexity(args.out, args.models)
        else:
            evaluate(args.out, args.models, PLANS[stage])


if __name__ == "__main__":
    main()
