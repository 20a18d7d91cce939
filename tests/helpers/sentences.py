"""Sentences of our own, for a tiny GLUE."""

import itertools

NOUNS = ["cat", "dog", "farmer", "pilot", "robot", "child"]
VERBS = ["sees", "greets", "follows", "paints"]
SENTENCES = [
    f"The {a} {verb} the {b}{ending}."
    for a, verb, b, ending in itertools.product(
        NOUNS, VERBS, NOUNS[:2], ["", " near the old cafe on 12 june"]
    )
]


def is_animal(sentence):
    return sentence.split()[1] in NOUNS[:2]
