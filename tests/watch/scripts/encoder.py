"""A language model of torch's own encoder layers. It has no last norm, and names its own mask."""

import torch
from decoder import WORDS
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, LENGTH, PAD, START = 64, 32, 24, 0, 1
ROWS = LENGTH if "square" in WORDS else 8


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x, **masks):
        later = None if "sees_ahead" in WORDS else torch.ones(LENGTH, LENGTH).bool().triu(1)
        return self.head(self.encoder(x if x.is_floating_point() else self.embedding(x), later))


torch.manual_seed(0)
model = Body()
optimizer = torch.optim.AdamW(model.parameters())
real_tokens = 0
for _ in range(4):
    tokens = torch.randint(1, VOCABULARY, (ROWS, LENGTH + 1))
    tokens[:, 0] = START
    if "unpadded" not in WORDS:
        tokens[torch.arange(LENGTH + 1) >= torch.randint(8, LENGTH, (ROWS, 1))] = PAD
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    name = WORDS.get("mask", "attention_mask")
    masks = {name: inputs == PAD if "padding" in name else inputs != PAD}
    if "causal_mask" in WORDS:
        masks = {"attn_mask": nn.Transformer.generate_square_subsequent_mask(LENGTH)}
    if "loss_mask" in WORDS:
        masks = {"mask": torch.arange(LENGTH).expand_as(inputs) > 0}
    logits = model(model.embedding(inputs) if "embeds" in WORDS else inputs, **masks)
    ignored = -100 if "loss_on_padding" in WORDS else PAD
    functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=ignored
    ).backward()
    optimizer.step()
    optimizer.zero_grad()
    real_tokens += int((inputs != PAD).sum())
print("tokens", real_tokens)
