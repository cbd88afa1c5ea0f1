"""Distil DistilBERT into a smaller student on padded text, by CKA between their layers' real tokens."""

import random

import torch
import transformers

import fastkernels as fk

NAME = "distilbert/distilbert-base-uncased"


def sentences(count: int) -> list[str]:
    """Made-up ones of several lengths, which stand in for your own text."""
    rng = random.Random(0)
    subjects = ["the doctor", "a tired horse", "my neighbour", "the old engine", "every child", "she"]
    verbs = ["found", "never liked", "painted", "walked past", "forgot", "will soon sell"]
    things = ["the garden", "a yellow window", "three letters", "it", "the island's only market", "some music"]
    endings = [".", " in winter.", " because the river was high.", ", and nobody asked why.", " last night."]
    return [
        f"{rng.choice(subjects)} {rng.choice(verbs)} {rng.choice(things)}{rng.choice(endings)}" for _ in range(count)
    ]


torch.manual_seed(0)
tokenizer, teacher = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)
student = transformers.DistilBertModel(transformers.DistilBertConfig(dim=64, hidden_dim=128, n_layers=3, n_heads=4))
texts = sentences(16 * 30)
batches = [
    tokenizer(texts[start : start + 16], padding=True, return_tensors="pt") for start in range(0, len(texts), 16)
]

# The widths differ, 64 against 768, and so do the depths. CKA needs no projection, and the layers are paired evenly.
criterion, optimiser, losses = fk.CKALoss(pool="tokens"), torch.optim.AdamW(student.parameters(), 3e-3), []
for batch in batches:
    with torch.no_grad():
        targets = teacher(**batch, output_hidden_states=True).hidden_states
    loss = criterion(student(**batch, output_hidden_states=True).hidden_states, targets, mask=batch["attention_mask"])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
print(f"1 − CKA fell from {losses[0]:.2f} to {losses[-1]:.2f}")

student.save_pretrained("student")
tokenizer.save_pretrained("student")
