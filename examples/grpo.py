"""GRPO with TRL's own trainer. `mrope.patch` makes it compute each prompt once for all its answers."""

import argparse
from tempfile import TemporaryDirectory

import datasets
import transformers
import trl

import mrope
from examples import common, tiny


def reward_lowercase(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The share of an answer's words that are in lower case. Put your own reward here."""
    answers = [completion[0]["content"].split() for completion in completions]
    return [sum(word.islower() for word in words) / max(len(words), 1) for words in answers]


def make_dataset() -> datasets.Dataset:
    photos = [common.read_image().rotate(degrees, expand=True).resize((256, 256)) for degrees in (0, 90, 180)]
    prompt = [{"role": "user", "content": "Describe the photo in lower case."}]
    return datasets.Dataset.from_list([{"images": [photo], "prompt": prompt} for photo in photos])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.grpo", description=__doc__)
    parser.add_argument("--checkpoint", help="a Qwen-VL's hub id or folder; default: small random weights")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()

    model, processor = common.load(args.checkpoint)
    processor.chat_template = processor.chat_template or tiny.CHAT_TEMPLATE
    markers = [model.config.image_token_id, model.config.video_token_id]
    with TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            folder,
            num_generations=8,
            per_device_train_batch_size=8,  # Only the rows of one forward pass share their prompt.
            max_completion_length=6,
            generation_kwargs={"suppress_tokens": markers},
            max_steps=args.steps,
            learning_rate=1e-6 if args.checkpoint else 1e-2,
            use_cpu=model.device.type == "cpu",
            bf16=model.device.type != "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            mrope.patch(model), reward_lowercase, arguments, make_dataset(), processing_class=processor
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history if "reward" in step]
    print(f"Reward: {rewards[0]:.2f} at first, {rewards[-1]:.2f} at last")
    print(f"The last step {mrope.describe(model).latest_call}.")


if __name__ == "__main__":
    common.run(main)
