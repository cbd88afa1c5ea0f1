"""Distil a sentence encoder in small batches, by CKA with and without a memory, and by cosine and MSE.

`python scripts/distillation.py [SEEDS [NAME ...]]` prints the table of docs/tutorials/cka-loss.md. The sentences are
from the docstrings of Python's standard library.
"""

import ast
import random
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import fastkernels as fk

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, ROWS_IN_STEP, HELD_OUT = 500, 32, 1000
Loss = Callable[[Tensor, Tensor], Tensor]


def cosine(student: Tensor, teacher: Tensor) -> Tensor:
    return 1 - functional.cosine_similarity(student, teacher).mean()


def cka_and_cosine(memory: int) -> Loss:
    cka = fk.CKALoss(memory=memory)
    return lambda student, teacher: cka(student, teacher) + cosine(student, teacher)


def spread_out_cka(memory: int) -> Loss:
    """CKA of unit rows, and a term that keeps their mean cosine near the teacher's."""
    cka = fk.CKALoss(memory=memory)

    def loss(student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = functional.normalize(student), functional.normalize(teacher)
        return cka(student, teacher) + (student @ student.T - teacher @ teacher.T).mean().square()

    return loss


# The rows in each batch, and the loss.
RUNS: dict[str, tuple[int, Callable[[], Loss]]] = {
    "CKA, batches of 32": (32, fk.CKALoss),
    "CKA": (4, fk.CKALoss),
    "CKA, memory=256": (4, lambda: fk.CKALoss(memory=256)),
    "the recipe": (4, lambda: spread_out_cka(256)),
    "CKA and cosine, memory=256": (4, lambda: cka_and_cosine(256)),
    "cosine": (32, lambda: cosine),  # these two are means over rows, so their batches' size makes no difference
    "MSE": (32, lambda: functional.mse_loss),
}


def sentences() -> list[str]:
    found, library = set(), Path(sysconfig.get_path("stdlib"))
    for path in [*library.glob("*.py"), *library.glob("*/*.py")]:
        if not {"test", "site-packages"} & set(path.relative_to(library).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                    text = " ".join((ast.get_docstring(node) or "").split())
                    found |= set(re.findall(r"(?:^|(?<=\. ))[A-Z][A-Za-z ,'-]{30,120}\.", text))
    return random.Random(0).sample(sorted(found), len(found))


def embed(model: nn.Module, tokens: dict[str, Tensor], rows: Tensor) -> Tensor:
    mask = tokens["attention_mask"][rows]
    length = int(mask.sum(1).max())
    states = model(tokens["input_ids"][rows, :length], mask[:, :length]).last_hidden_state
    return (states * mask[:, :length, None]).sum(1) / mask.sum(1, keepdim=True)


def distil(tokens: dict[str, Tensor], targets: Tensor, batch: int, loss: Loss, seed: int) -> tuple[float, float]:
    """Return the held-out agreement with the teacher's ten neighbours, and the mean cosine between two embeddings."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    body = transformers.BertModel(transformers.BertConfig(vocab_size=int(tokens["input_ids"].max()) + 1, **sizes))
    head = nn.Linear(64, targets.shape[1])  # which cosine and MSE need, and so every student has
    optimiser = torch.optim.AdamW([*body.parameters(), *head.parameters()], 2e-3, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, STEPS // 10, STEPS)
    epochs = [HELD_OUT + torch.randperm(len(targets) - HELD_OUT) for _ in range(STEPS * ROWS_IN_STEP // 1000)]
    for rows in torch.cat(epochs).split(ROWS_IN_STEP)[:STEPS]:
        for part in rows.split(batch):
            (loss(head(embed(body, tokens, part)), targets[part]) * batch / ROWS_IN_STEP).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    with torch.no_grad():
        found = functional.normalize(head(embed(body.eval(), tokens, torch.arange(HELD_OUT))))
    return fk.mutual_knn(found, targets[:HELD_OUT]).item(), (found @ found.T).mean().item()


def main(seeds: int, names: list[str]) -> None:
    texts, teacher = sentences(), transformers.AutoModel.from_pretrained(TEACHER)
    tokens = dict(transformers.AutoTokenizer.from_pretrained(TEACHER)(texts, padding=True, return_tensors="pt"))
    with torch.no_grad():
        targets = torch.cat([embed(teacher, tokens, rows) for rows in torch.arange(len(texts)).split(64)])
    tokens["input_ids"] = tokens["input_ids"].unique(return_inverse=True)[1]  # the student needs no other words
    unit = functional.normalize(targets[:HELD_OUT])
    print(f"{len(texts):,} sentences. The teacher's mean cosine is {(unit @ unit.T).mean():.2f}.")
    for name in names or RUNS:
        batch, make_loss = RUNS[name]
        results = torch.tensor([distil(tokens, targets, batch, make_loss(), seed) for seed in range(seeds)])
        least, most = results[:, 0].aminmax()
        agreement, parallel = results.mean(0)
        print(f"| {name} | {agreement:.3f} ({least:.3f} to {most:.3f}) | {parallel:.2f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:])
