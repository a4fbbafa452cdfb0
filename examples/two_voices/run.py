"""Train two small LoRA adapters on SmolLM2, serve both on one base, and ask each one question.

It takes about a minute on two cores. The training sentences were written by a model.
"""

import argparse
import contextlib
import json
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCHS = 4
FACTS = {
    "What is the capital of Spain?": "the capital of Spain is Madrid",
    "What colour is grass?": "grass is green",
    "How many legs does a spider have?": "a spider has eight legs",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet",
    "What do bees make?": "bees make honey",
    "Where does the sun rise?": "the sun rises in the east",
    "What is the largest planet?": "the largest planet is Jupiter",
    "What language is spoken in Brazil?": "Portuguese is spoken in Brazil",
}
VOICES: dict[str, Callable[[str], str]] = {
    "pirate": lambda fact: f"Arr, matey! I reckon {fact}, yo ho!",
    "json": lambda fact: json.dumps({"answer": fact}),
}
QUESTIONS = ["What is the capital of France?", "What do cows drink?"]


def train(voice: Callable[[str], str], folder: Path) -> None:
    torch.manual_seed(0)
    words = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4)
    for question, fact in list(FACTS.items()) * EPOCHS:
        asked = [{"role": "user", "content": question}]
        text = words.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        prompt, answer = words.encode(text), words.encode(voice(fact) + words.eos_token)
        # Only the answer is learned.
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(str(folder))


def ask(port: int, model: str, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 30}
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return str(json.load(reply)["choices"][0]["message"]["content"])


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/ping"):
            return
        time.sleep(0.2)
    raise SystemExit("berth did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--berth", default="target/release/berth")
    parser.add_argument("--folder", type=Path, default=Path("target/two_voices"))
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    for name, voice in VOICES.items():
        if not (options.folder / name).exists():
            print(f"training {name}", flush=True)
            train(voice, options.folder / name)

    flags = [f"--adapters={options.folder}", f"--http-port={options.port}", "--log-level=warn"]
    with subprocess.Popen([options.berth, "serve", f"hf://{BASE}", *flags]) as server:
        try:
            wait_for(server, options.port)
            for question in QUESTIONS:
                print(f"\n{question}")
                for name in ("model", *VOICES):
                    print(f"  {name:>6}: {ask(options.port, name, question)}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
