"""Steps of TRL's own trainers, on the stock model and on the patched one."""

import math
import time
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import transformers
import trl

import mrope
from benchmarks.meters import Measured, Meter
from benchmarks.subjects import Qwen
from examples import common, tiny

ANSWER_TOKENS, PROMPT_TOKENS = 64, 1024


class _Steps(transformers.TrainerCallback):
    """It times whole steps, generation included, and stops before one that would not fit in `seconds`."""

    def __init__(self, meter: Meter, seconds: float, most: float) -> None:
        self.meter, self.deadline, self.most = meter, time.perf_counter() + seconds, most

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.meter.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.meter.stop()
        is_late = time.perf_counter() + self.meter.times[-1] > self.deadline
        control.should_training_stop = is_late or len(self.meter.times) >= self.most


def grpo(subject: Qwen, micro_batch: int = 8, accumulation: int = 1, **more: Any) -> dict[str, Measured]:
    tokens = ANSWER_TOKENS // subject.options.shrink
    markers = [getattr(subject.stock.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    settings = {
        "num_generations": 8,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "max_completion_length": tokens,
        **more,
        "generation_kwargs": {
            "min_new_tokens": tokens,
            "suppress_tokens": [each for each in markers if each],
        },
    }

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {tokens}
        return [sum(ids) % 97 / 97 for ids in completion_ids]

    return _compare(subject, "GRPO", settings, {}, lambda model: {"reward_funcs": reward})


def dpo(subject: Qwen) -> dict[str, Measured]:
    tokenizer, tokens = subject.processor.tokenizer, ANSWER_TOKENS // subject.options.shrink
    texts = {"chosen": "A woman in uniform. " * tokens, "rejected": "Two dogs on a beach. " * tokens}
    answers = {
        key: [{"role": "assistant", "content": tokenizer.decode(tokenizer.encode(text)[:tokens])}]
        for key, text in texts.items()
    }

    def reference(model: Any) -> dict[str, Any]:
        """As TRL would load it from the checkpoint. It is patched if the policy is."""
        twin = tiny.twin(subject.stock)
        return {"ref_model": mrope.patch(twin) if mrope.describe(model).patched else twin}

    return _compare(
        subject, "DPO", {"per_device_train_batch_size": 1, "max_length": None}, answers, reference
    )


def _compare(subject: Qwen, method: str, settings: Any, answers: Any, more: Any) -> dict[str, Measured]:
    options, results, most = subject.options, {}, math.inf
    side = subject.image_side(PROMPT_TOKENS // options.shrink)
    prompt = [{"role": "user", "content": "Describe the photo."}]
    photos = [common.read_image().rotate(degrees).resize((side, side)) for degrees in (0, 90, 180, 270)]
    dataset = datasets.Dataset.from_list(
        [{"images": [photo], "prompt": prompt, **answers} for photo in photos]
    )
    for name, original in (("stock", subject.stock), ("ours", subject.ours)):
        model, meter = tiny.twin(original), Meter(options.device)  # TRL changes the instance that it gets.
        with TemporaryDirectory() as folder:
            arguments = getattr(trl, f"{method}Config")(
                folder,
                **settings,
                **subject.trainer_settings,
                **{"max_steps": 20, "optim": "sgd", "learning_rate": 0.0, "bf16": False, "logging_steps": 1},
                **{"use_cpu": options.device.type == "cpu", "save_strategy": "no", "report_to": "none"},
                disable_tqdm=True,
            )
            trainer = getattr(trl, f"{method}Trainer")(
                model=model,
                args=arguments,
                train_dataset=dataset,
                processing_class=subject.processor,
                callbacks=[_Steps(meter, options.seconds, most)],
                **more(model),
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        assert trainer.state.log_history[0]["grad_norm"] > 0
        results[name] = meter.measured()._replace(latest_call=mrope.describe(model).latest_call)
        most = len(meter.times)
    return results
