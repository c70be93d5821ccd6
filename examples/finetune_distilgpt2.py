"""Fine-tunes distilgpt2 on a text file, by default on the topics of Python's own help.

The script knows nothing of torchtidy. Profile it with:

    torchtidy run --steps 12 -o report.html examples/finetune_distilgpt2.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

MODEL = "distilbert/distilgpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 on a text file.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--max-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens per sample")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    return parser.parse_args()


def samples_of(text: str, length: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    loader = DataLoader(samples_of(text, args.length), args.batch_size, shuffle=True, drop_last=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, args.max_steps // 10, args.max_steps)

    for step, batch in zip(range(1, args.max_steps + 1), loader, strict=False):
        batch = batch.to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
