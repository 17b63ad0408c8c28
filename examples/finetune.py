"""Fine-tune a Qwen-VL on packed batches with the transformers Trainer: which way up is the photo?"""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

from transformers import Trainer, TrainingArguments

import mrope
from examples import common

ANSWERS = {0: "Upright.", 90: "On its left side.", 180: "Upside down.", 270: "On its right side."}


def make_sample(processor: Any, degrees: int, side: int) -> dict[str, Any]:
    photo = common.read_image().rotate(degrees, expand=True)
    photo.thumbnail((side, side))
    question = f"<|im_start|>user\n{common.IMAGE}Which way up is it?<|im_end|>\n<|im_start|>assistant\n"
    answer = f"{ANSWERS[degrees]}<|im_end|>"
    sample = dict(common.encode(processor, question + answer, [photo]))
    sample["labels"] = sample["input_ids"].clone()
    sample["labels"][:, : -len(processor.tokenizer.encode(answer))] = -100
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument("--checkpoint", help="a Qwen-VL's hub id or folder; default: small random weights")
    args = parser.parse_args()

    model, processor = common.load(args.checkpoint)
    samples = [make_sample(processor, degrees, side) for degrees in ANSWERS for side in (64, 160)]
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            num_train_epochs=4,
            learning_rate=1e-5 if args.checkpoint else 3e-3,
            save_strategy="no",
            prediction_loss_only=True,
            dataloader_pin_memory=False,
            disable_tqdm=True,
        )
        trainer = Trainer(mrope.patch(model), arguments, mrope.PackingCollator(model.config), samples)
        before = trainer.evaluate(samples)["eval_loss"]
        trainer.train()
        print(f"Loss: {before:.2f} before, {trainer.evaluate(samples)['eval_loss']:.2f} after")


if __name__ == "__main__":
    common.run(main)
