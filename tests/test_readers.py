"""The fast readers against the plain one, and against themselves in other company."""

import math
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import WORDS, clozes, facts
from torch.testing import assert_close

from knreader.cloze.additions import named_features, new_reader
from knreader.cloze.batches import Batcher
from knreader.cloze.dataset import INTERACTIONS, Split, Vocabulary, configure
from knreader.cloze.fast import plain_batch, plain_copy, plain_name
from knreader.data.cbt import pack_questions
from knreader.data.text import BLANK
from knreader.knowledge.facts import collect
from knreader.knowledge.retrieval import retrieve

CPU = torch.device("cpu")
VOCABULARY = Vocabulary(sorted({word.lower() for word in WORDS[:-3]}))
configs = st.builds(
    configure,
    st.just("smoke"),
    hidden=st.sampled_from([3, 8, 20]),
    embedding=st.sampled_from([4, 7]),
    dropout=st.just(0),
    gamma=st.sampled_from([0, 0.3, 0.5, 1]),
    memory=st.sampled_from(["subj-obj", "obj-obj"]),
    pooling=st.sampled_from(["logits", "probabilities"]),
    interactions=st.sets(st.sampled_from(INTERACTIONS), min_size=1).map(",".join),
)

ADDED = {"matching": "features", "rereading": "gated", "mixing": "learned"}
additions = st.fixed_dictionaries({}, optional={name: st.just(value) for name, value in ADDED.items()})


@st.composite
def splits(draw):
    asked, table = draw(clozes), collect(draw(facts))
    asked = pack_questions([*asked, replace(asked[0], question=asked[-1].question)])  # two share a story
    return Split(asked, table, retrieve(asked, table, draw(st.integers(0, 12)))[0])


def random_reader(config):
    torch.manual_seed(0)
    reader = new_reader(config, len(VOCABULARY))
    for weight in reader.parameters():
        weight.detach().normal_(0, 0.4)
    return reader


def scores(reader, split, rows):
    return reader(Batcher(split, VOCABULARY, CPU)(np.array(rows)))


@given(configs, splits())
def test_scores_and_gradients_equal_the_plain_readers(config, split):
    fast, rows = random_reader(config), np.arange(len(split))
    plain = plain_copy(config, fast.state_dict())
    ours, theirs = scores(fast, split, rows), plain(plain_batch(split, rows, VOCABULARY))
    assert_close(ours.exp(), theirs.exp(), atol=1e-5, rtol=1e-4)
    for found in (ours, theirs):
        found[rows, split.questions.answer].sum().backward()
    for name, weight in fast.named_parameters():
        assert_close(weight.grad, plain.get_parameter(plain_name(name)).grad, atol=2e-4, rtol=1e-3)


@given(configs, splits())
def test_the_as_reader_is_the_plain_term_alone(config, split):
    reader, rows = random_reader(configure(**vars(config) | {"model": "as-reader"})), np.arange(len(split))
    plain = plain_copy(replace(config, interactions="ctx-ctx"), reader.state_dict() | {"weights": torch.ones(1)})
    assert_close(scores(reader, split, rows).exp(), plain(plain_batch(split, rows, VOCABULARY)).exp())


@given(configs, additions, splits(), st.randoms())
def test_padding_and_order_never_change_a_score(config, added, split, rng):
    reader, order = random_reader(replace(config, **added)).eval(), rng.sample(range(len(split)), len(split))
    alone = torch.cat([scores(reader, split, [row]) for row in order])
    assert_close(scores(reader, split, order).exp(), alone.exp())


@pytest.mark.parametrize("model", ["knreader", "as-reader"])
@given(added=additions, split=splits())
def test_no_score_depends_on_the_answer(model, added, split):
    reader, rows = random_reader(configure("smoke", model=model, **added)).eval(), range(len(split))
    other = replace(split, questions=replace(split.questions, answer=(split.questions.answer == 0).astype(int)))
    assert torch.equal(scores(reader, split, rows), scores(reader, other, rows))


def features_by_loops(cloze):
    words = [word for sentence in cloze.story for word in sentence]
    story, question = (VOCABULARY.rows(text).tolist() for text in (words, cloze.question))
    blank, places = cloze.question.index(BLANK), [n for n, word in enumerate(words) if word in cloze.candidates]
    named = [words[place] for place in places]

    def weighed(some):
        return math.log1p(sum(math.log1p(1 / story.count(word)) for word in some))

    for n, place in enumerate(places):
        found = {"itself in the question": story[place] in question}
        for side, sign in {"before": -1, "after": 1}.items():
            ours, theirs = story[place::sign][1:21], question[blank::sign][1:21]
            pairs = list(zip(ours, theirs, strict=False))
            found |= {f"same at {sign * (k + 1):+}": k < len(pairs) and ours[k] == theirs[k] for k in range(3)}
            found[f"same run {side}"] = weighed(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            found[f"itself {side} the blank"] = story[place] in theirs
            found |= {f"shared in {k} {side}": weighed(w for w in ours[:k] if w in question) for k in (3, 8, 20)}
        yield found | {
            "mentions": math.log(named.count(named[n])) / 2,
            "first": named[n] not in named[:n],
            "last": named[n] not in named[n + 1 :],
            "tokens left": math.log(len(story) - place) / 4,
            "mentions left": math.log(len(places) - n) / 2,
            "as the one before": named[n] in named[:n][-1:],
            "as the one after": named[n] in named[n + 1 :][:1],
        }


@given(clozes)
def test_match_features_equal_plain_loops(asked):
    batch = Batcher(Split.bare(pack_questions(asked)), VOCABULARY, CPU)(np.arange(len(asked)))
    expected = [mention for cloze in asked for mention in features_by_loops(cloze)]
    columns = {name: torch.tensor([float(mention[name]) for mention in expected]) for name in expected[0]}
    assert_close(named_features(batch, len(VOCABULARY)), columns)
