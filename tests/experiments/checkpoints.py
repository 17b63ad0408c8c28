"""Small random checkpoints with real processors, for the commands that take a folder."""

import transformers

from examples import common, tiny


def save_checkpoint(family, folder, seed=0):
    if family == "llama":
        processor = transformers.AutoTokenizer.from_pretrained(tiny.TOKENIZER)
        model = tiny.model(family, seed=seed, vocab_size=len(processor))
    elif family in tiny.TILE_FAMILIES:
        processor = _tile_processor(family)
        model = tiny.model(family, seed=seed, vocab_size=len(processor.tokenizer))
        model.config.image_token_id = processor.image_token_id
    else:
        processor = _qwen_processor(family)
        vision = {"patch_size": 16} | ({"window_size": 64} if family == "qwen2_5_vl" else {})
        model = tiny.model(family, seed=seed, vocab_size=len(processor.tokenizer), vision=vision)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _tile_processor(family):
    real = transformers.AutoProcessor.from_pretrained(common.TRAINED)
    if family == "internvl":
        markers = {f"{name}_image_token": f"<{name}>" for name in ("start", "end", "context")}
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tiny.TOKENIZER, extra_special_tokens=markers | {"video_token": "<video>"}
        )
        template = tiny.CHAT_TEMPLATE.replace(
            "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
            "{{ '<video>' if part.type == 'video' else '<context>' }}",
        )
        size = {"height": 24, "width": 24}
        images, videos = (
            transformers.GotOcr2ImageProcessor(size=size),
            transformers.InternVLVideoProcessor(size=size),
        )
        images.max_patches = 2
        return transformers.InternVLProcessor(images, tokenizer, videos, 9, template)
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    parts = {"tokenizer": real.tokenizer, "image_seq_len": 9, "chat_template": real.chat_template}
    if family == "idefics3":
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **parts)
    videos = transformers.SmolVLMVideoProcessor(**sizes, num_frames=64, fps=1)
    return transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes), video_processor=videos, **parts
    )


def _qwen_processor(family):
    patches, tokenizer = (
        {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2},
        tiny.processor().tokenizer,
    )
    frame = {"size": {"shortest_edge": 32**2, "longest_edge": 96**2}, **patches}
    images = transformers.Qwen2VLImageProcessor(**frame)
    if family == "qwen2_5_vl":
        videos = transformers.Qwen2VLVideoProcessor(**frame)
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=tiny.CHAT_TEMPLATE)
    videos = transformers.Qwen3VLVideoProcessor(
        size={"shortest_edge": 32**2, "longest_edge": 16 * 96**2}, **patches
    )
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=tiny.CHAT_TEMPLATE)
