"""The demo's work: teach a small model a toy language, time the attention loop, and tune a plain decoder."""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .nn import AttentionDecoder, GeneralAttention
from .ops import backends
from .ops.attention.memory import AttentionMemory
from .search import greedy_search

__all__: list[str] = []

_NOUNS = {"Tom": "汤姆", "Jerry": "杰瑞", "Mary": "玛丽", "John": "约翰", "Anna": "安娜", "David": "大卫"}
_VERBS = {"chases": "追逐", "sees": "看见", "likes": "喜欢", "helps": "帮助", "knows": "认识"}
_DICTIONARY = _NOUNS | _VERBS
_END = len(_DICTIONARY)
TOKENS = _END + 1
SENTENCE = ("Tom", "chases", "Jerry")
CORPUS = [words for words in itertools.product(_NOUNS, _VERBS, _NOUNS) if words != SENTENCE]
TRANSLATION_SHAPE = (64, 50, 512, 30)  # batch, source length, width, steps
CAPTIONING_SHAPE = (16, 196, 1024, 256, 12)  # batch, pixels, encoder width, width, steps
CAPTIONING_WORDS = 1000


def _say_compiling(purpose: str, device: torch.device) -> None:
    if sys.stderr is not None and backends.choose("auto", device, torch.float32) != "eager":
        sys.stdout.flush()
        print(f"demo: compiling the kernels for {purpose}, unless they are cached", file=sys.stderr, flush=True)


def numbers(sentences: Sequence[Sequence[str]], device: torch.device) -> Tensor:
    """The sentences as (B,4) tokens, with the end token last. A word and its translation have the same number."""
    words = list(_DICTIONARY)
    return torch.tensor([[*map(words.index, sentence), _END] for sentence in sentences], device=device)


class ToyTranslator(nn.Module):
    """A translator whose encoder outputs each know one word and its place, so attention must find the right one."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.words = nn.Embedding(TOKENS, width)
        self.places = nn.Parameter(torch.randn(len(SENTENCE) + 1, width))
        self.decoder = AttentionDecoder(TOKENS, width, width, GeneralAttention(width, width, scale=width**-0.5))

    def encode(self, source: Tensor) -> Tensor:
        return self.places + nn.functional.embedding(source, self.words.weight)


def train(device: torch.device, steps: int = 300) -> tuple[ToyTranslator, list[float]]:
    """Train the toy translator, and give it with each step's loss."""
    _say_compiling("the toy translator", device)
    torch.manual_seed(0)
    model = ToyTranslator().to(device)
    corpus = numbers(CORPUS, device)
    losses = []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        batch = corpus[torch.randperm(len(corpus))[:32]]
        previous = batch.roll(1, 1)  # the end token also starts a sentence
        loss = model.decoder.loss(previous, batch, model.encode(batch)) / batch.numel()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


@torch.no_grad()
def translate(model: ToyTranslator, sentence: Sequence[str]) -> list[tuple[str, list[float]]]:
    """Each output word, with its weights over the source's words and end token."""
    source = numbers([sentence], model.places.device)
    state, memory = model.decoder.start(model.encode(source))
    step = functools.partial(model.decoder.step, memory=memory)
    (found,) = greedy_search(step, state, start_token=_END, end_token=_END, max_length=10)
    assert found.alignment is not None
    words = list(_DICTIONARY.values())
    rows = zip(found.tokens, found.alignment.tolist(), strict=True)
    return [(words[token], weights) for token, weights in rows if token != _END]


def time_loops(device: torch.device) -> tuple[float, float]:
    """The median seconds of a decoder's attention steps, forward plus backward, for (ours, eager PyTorch)."""
    _say_compiling("the attention loop", device)
    batch, source_length, width, steps = TRANSLATION_SHAPE
    keys = torch.randn(batch, source_length, width, device=device, requires_grad=True)
    queries = [(torch.randn(batch, width, device=device) * width**-0.5).requires_grad_() for _ in range(steps)]
    upstream = [torch.randn(batch, width, device=device) for _ in range(steps)]
    lengths = torch.randint(source_length // 2, source_length + 1, (batch,), device=device)

    def ours() -> list[Tensor]:
        memory = AttentionMemory(keys, lengths=lengths)
        return [memory.attend(query)[0] for query in queries]

    def eager() -> list[Tensor]:
        padding = torch.arange(source_length, device=device) >= lengths[:, None, None]
        scores = (torch.bmm(query[:, None], keys.mT).masked_fill(padding, -torch.inf) for query in queries)
        return [torch.bmm(score.softmax(-1), keys).squeeze(1) for score in scores]

    def seconds(loop: Callable[[], list[Tensor]]) -> float:
        began = time.perf_counter()
        torch.autograd.grad(loop(), [keys, *queries], upstream)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    rounds = [(seconds(ours), seconds(eager)) for _ in range(7)]
    our_times, eager_times = zip(*rounds[2:], strict=True)  # the first two warm up
    return statistics.median(our_times), statistics.median(eager_times)


class TutorialAttention(nn.Module):
    """Additive attention as the tutorials write it, in plain PyTorch."""

    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(encoder_width, width)
        self.query = nn.Linear(width, width)
        self.energy = nn.Linear(width, 1)

    def forward(self, image: Tensor, hidden: Tensor) -> Tensor:
        """The context (B,E), for an image (B,S,E) and a hidden state (B,H)."""
        scores = self.energy(torch.tanh(self.key(image) + self.query(hidden).unsqueeze(1)))
        weights: Tensor = scores.softmax(dim=1)
        return (weights * image).sum(dim=1)


class PlainCaptioner(nn.Module):
    def __init__(self, words: int, encoder_width: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.attention = TutorialAttention(encoder_width, width)
        self.cell = nn.LSTMCell(width + encoder_width, width)
        self.output = nn.Linear(width, words)

    def forward(self, image: Tensor, previous_words: Tensor) -> Tensor:
        """The logits (B,T,words), for an image (B,S,E) and the previous words (B,T)."""
        hidden = image.new_zeros(len(image), self.cell.hidden_size)
        cell_state = torch.zeros_like(hidden)
        logits = []
        for word in previous_words.unbind(dim=1):
            context = self.attention(image, hidden)
            step_input = torch.cat((self.embedding(word), context), dim=1)
            hidden, cell_state = self.cell(step_input, (hidden, cell_state))
            logits.append(self.output(hidden))
        return torch.stack(logits, dim=1)


def tuning_example(device: torch.device) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The arguments of `autotune`, for a training step of a decoder that knows nothing of this package."""
    batch, pixels, encoder_width, width, steps = CAPTIONING_SHAPE
    model = PlainCaptioner(CAPTIONING_WORDS, encoder_width, width).to(device)
    image = torch.randn(batch, pixels, encoder_width, device=device)
    captions = torch.randint(CAPTIONING_WORDS, (batch, steps + 1), device=device)

    def run() -> Tensor:
        logits = model(image, captions[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), captions[:, 1:].flatten())

    return model, run
