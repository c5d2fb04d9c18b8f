"""Print 10,000 lines of {"text": "..."}, which stand in for your own data. The texts have 5 to 60 words."""

import json
import random

WORDS = ["the", "a", "old", "small", "red", "river", "town", "model", "answers", "finds", "near", "every", "morning"]

chance = random.Random(0)
for _ in range(10_000):
    print(json.dumps({"text": " ".join(chance.choices(WORDS, k=chance.randint(5, 60)))}))
