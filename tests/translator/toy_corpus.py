import itertools

_NOUNS = {"Tom": "汤姆", "Jerry": "杰瑞", "Mary": "玛丽", "John": "约翰", "Anna": "安娜"}
_VERBS = {"chases": "追逐", "sees": "看见", "likes": "喜欢"}

PAIRS = [
    (f"{subject} {verb} {object_}.", f"{_NOUNS[subject]}{_VERBS[verb]}{_NOUNS[object_]}。")
    for subject, verb, object_ in itertools.product(_NOUNS, _VERBS, _NOUNS)
]
SMALL = {"embedding_size": 8, "hidden_size": 16, "batch_size": 8, "device": "cpu"}
SMALL_OPTIONS = [text for name, value in SMALL.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def write(path, pairs=PAIRS):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path
