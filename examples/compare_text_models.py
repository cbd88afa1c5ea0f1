"""Compare the student that distil_text.py saved with its teacher, block by block. Padding is left out."""

import itertools
import random

import transformers

import fastkernels as fk

teacher = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
student = transformers.AutoModel.from_pretrained("student")
tokenizer = transformers.AutoTokenizer.from_pretrained("student")

subjects = ["she", "the doctor", "a child", "my old neighbour"]
deeds = ["forgot it", "painted the garden", "will sell three letters", "walked past a window", "found the market"]
endings = [".", " last night.", " because nobody asked.", " in winter, when the river was high."]
texts = [f"{who} {what}{end}" for who, what, end in itertools.product(subjects, deeds, endings)]
random.Random(0).shuffle(texts)
loader = [tokenizer(texts[start : start + 16], padding=True, return_tensors="pt") for start in range(0, len(texts), 16)]

found = fk.compare_models(student, teacher, loader, blocks=True, pool="tokens")
low, high = found.interval()
print(found.to_frame().round(2), f"Each is within {(high - low).max() / 2:.2f}, at 95%.", sep="\n")
found.plot("cka.png", names=("the student", "DistilBERT"))
