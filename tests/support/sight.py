"""Tiny random models that see, with their processors."""

import copy
import json
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from support import decoders, pictures, seq2seq
from support.decoders import shake

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 44}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
LABELS = {"id2label": dict(enumerate(["cat", "dog", "temple", "flower", "sky", "sea"]))}


def files():
    """Wide, tall and tiny. None loses anything, so both sides start from the same pixels."""
    temple, flower = pictures.photos()
    images = [temple.resize((150, 100)), flower.crop((200, 60, 297, 310)), temple.resize((9, 7))]
    return [pictures.as_file(image, "PNG") for image in images]


def data_url(file):
    return f"data:image/png;base64,{pictures.as_text(file)}"


def shaken(kind, config):
    torch.manual_seed(0)
    built = kind(config).eval()
    shake(built.parameters(), 5)
    return built


def image_model(kind, classifies=False):
    """With its image processor."""
    if kind == "vit":
        config = transformers.ViTConfig(**VISION, **LABELS)
        name, processor = "ViT", transformers.ViTImageProcessor(**SQUARE)
    else:
        config = transformers.Dinov2Config(**VISION, **LABELS, use_swiglu_ffn="swiglu" in kind)
        # Not the size that it was made for.
        sizes = {"size": {"shortest_edge": 50}, "crop_size": {"height": 48, "width": 43}}
        name, processor = "Dinov2", transformers.BitImageProcessor(**sizes)
    name += "ForImageClassification" if classifies else "Model"
    return shaken(getattr(transformers, name), config), processor


def clip_tokenizer():
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(end_of_word_suffix="</w>"))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    raw.train_from_iterator([decoders.STORY.lower(), "this is a photo of a cat"], trainer)
    model = json.loads(raw.to_str())["model"]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *model["vocab"]]
    tokens = dict.fromkeys([*tokens, "<|startoftext|>", "<|endoftext|>"])
    merges = [tuple(pair) for pair in model["merges"]]
    return transformers.CLIPTokenizer({token: id for id, token in enumerate(tokens)}, merges)


def dual_model(kind):
    """With its processor."""
    text = SMALL | {"max_position_embeddings": 64, "intermediate_size": 36}
    if kind == "siglip":
        with tempfile.TemporaryDirectory() as folder:
            pieces = seq2seq.pieces(
                [decoders.STORY.lower(), "this is a photo of a cat"],
                pad_id=0,
                eos_id=1,
                unk_id=2,
                bos_id=-1,
            )
            Path(folder, "spiece.model").write_bytes(pieces)
            words = transformers.SiglipTokenizer(
                f"{folder}/spiece.model", model_input_names=["input_ids"]
            )
        text |= {"vocab_size": len(words)}
        config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
        built = shaken(transformers.SiglipModel, config)
        return built, transformers.SiglipProcessor(
            transformers.SiglipImageProcessor(**SQUARE), words
        )
    words = clip_tokenizer()
    end = 2 if kind == "older clip" else words.eos_token_id
    text |= {"vocab_size": len(words), "eos_token_id": end, "hidden_size": 24}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=20)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return shaken(transformers.CLIPModel, config), transformers.CLIPProcessor(images, words)


def chat_tokenizer(marker, named, others=()):
    words = copy.deepcopy(decoders.tokenizer())
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        extra_special_tokens=named,
    )
    words.add_tokens(list(others), special_tokens=True)
    template = (
        "{{ bos_token }}{% for message in messages %}[{{ message.role }}] "
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{marker}' }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}[assistant]"
    )
    return words, template


def text_config(kind, words):
    tokens = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return copy.deepcopy(decoders.SIZES | decoders.KINDS[kind][1] | tokens)


def idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    own = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles]
    words, template = chat_tokenizer("<image>", {}, own)
    # Its template, like SmolVLM2's, knows no plain strings.
    template = template.replace("message.content is string", "false")
    config = transformers.Idefics3Config(
        text_config=text_config("llama", words) | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=words.convert_tokens_to_ids("<image>"),
    )
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 90}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, words, 4, template)
    return shaken(transformers.Idefics3ForConditionalGeneration, config), processor


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    words, template = chat_tokenizer("<start_of_image>", named | {"image_token": "<soft>"})
    config = transformers.Gemma3Config(
        text_config=text_config("gemma3", words),
        vision_config=VISION | {"image_size": 80, "vision_use_head": False},
        mm_tokens_per_image=25,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 80, "width": 80})
    processor = transformers.Gemma3Processor(images, words, template, 25)
    return shaken(transformers.Gemma3ForConditionalGeneration, config), processor


def qwen(kind):
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    named |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    words, template = chat_tokenizer("<|vision_start|><|image_pad|><|vision_end|>", named)
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 44, "num_heads": 2}
    vision |= {"patch_size": 4, "num_position_embeddings": 36, "out_hidden_size": 48}
    if kind == "qwen3-vl":
        name, text = "Qwen3VL", text_config("qwen3", words) | {"num_hidden_layers": 3}
        text |= decoders.rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)
        vision |= {"deepstack_visual_indexes": [0, 2]}
    else:
        name, text = "Qwen3_5", text_config("qwen3.5", words)
    ids = {f"{role}_id": words.convert_tokens_to_ids(token) for role, token in named.items()}
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, **ids)
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 256, "longest_edge": 2400}
    )
    videos = transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(images, words, videos, chat_template=template)
    return shaken(getattr(transformers, f"{name}ForConditionalGeneration"), config), processor


CHAT_MODELS = {
    "idefics3": idefics3,
    "gemma3": gemma3,
    "qwen3-vl": lambda: qwen("qwen3-vl"),
    "qwen3.5": lambda: qwen("qwen3.5"),
}


def save(folder, built, processor):
    built.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def chat(*parts):
    """One user's message in OpenAI's terms, of texts and files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def prepared(processor, messages):
    """What the checkpoint's own processor makes of OpenAI's messages."""

    def own(part):
        return part if "text" in part else {"type": "image", "url": part["image_url"]["url"]}

    def parts(content):
        return (
            [{"type": "text", "text": content}] if isinstance(content, str) else map(own, content)
        )

    messages = [each | {"content": list(parts(each["content"]))} for each in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    return processor.apply_chat_template(messages, return_tensors="pt", **options)
