"""Checkpoints and adapters of real sizes, with random weights, which are as fast as real ones."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model

VOCABULARY = 128_256
LLAMAS: dict[str, dict[str, Any]] = {
    "1.2B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def tokenizer(size: int) -> Any:
    """Token 7 is the word w7."""
    words = {f"w{index}": index for index in range(size)}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=raw, pad_token="w0")


def llama(size: str, folder: Path) -> Any:
    heads: dict[str, Any] = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=8192, **heads, **LLAMAS[size]
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    tokenizer(VOCABULARY).save_pretrained(folder)
    return model


def save_adapters(model: Any, folder: Path, count: int) -> None:
    """Each has rank 16 on every linear layer of the blocks."""
    config = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    adapted: Any = get_peft_model(model, config, autocast_adapter_dtype=False)
    for index in range(count):
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(folder / "adapters" / str(index), save_embedding_layers=False)
    adapted.unload()


def bert(folder: Path) -> Any:
    torch.manual_seed(0)
    model: Any = transformers.BertForSequenceClassification(transformers.BertConfig())
    model.half().eval().save_pretrained(folder)
    tokenizer(model.config.vocab_size).save_pretrained(folder)
    return model.cuda()
