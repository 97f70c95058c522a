"""Write simple sentences with a stretch of garbage: `python spiky_corpus.py corpus.txt`.

Read as bytes at the default 8 samples of 128 tokens a step, the garbage fills steps 33 to 35.
"""

import random
import string
import sys
from pathlib import Path

STEP = 8 * 128
SUBJECTS = ["the cat", "a dog", "the old man", "her sister", "the teacher", "a little bird"]
VERBS = ["sees", "likes", "follows", "hears", "remembers", "finds"]
OBJECTS = ["the river", "a red house", "the morning train", "an open door", "the hill"]


def corpus() -> str:
    rng = random.Random(0)
    text = ""
    while len(text) <= 50 * STEP:
        text += f"{rng.choice(SUBJECTS)} {rng.choice(VERBS)} {rng.choice(OBJECTS)}. "
    garbage = rng.choices(string.ascii_uppercase + string.digits + "#$%&*+=@^~", k=3 * STEP)
    return text[: 32 * STEP] + "".join(garbage) + text[35 * STEP :]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).write_text(corpus())
