"""The plain and the fast readers against the paper in loops, and against themselves in other company."""

import math
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import getitem

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import WORDS, clozes, facts
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from knreader.cloze.additions import assemble, named_features
from knreader.cloze.as_reader import ASReader
from knreader.cloze.batches import Batcher
from knreader.cloze.dataset import INTERACTIONS, Split, Vocabulary, configure, relation_word
from knreader.cloze.evidence import attention_of
from knreader.cloze.fast import FastKnReader, quickened
from knreader.cloze.knreader import KnReader
from knreader.cloze.training import Trained, new_reader
from knreader.core.files import InputError
from knreader.data.cbt import pack_questions
from knreader.data.text import BLANK
from knreader.knowledge.facts import collect
from knreader.knowledge.retrieval import retrieve
from knreader.pictures import FACTS, running_batch, running_split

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
    pooling=st.sampled_from(["logits", "probabilities", "normalised"]),
    interactions=st.sets(st.sampled_from(INTERACTIONS), min_size=1).map(",".join),
)

ADDED = {"matching": "features", "rereading": "gated", "mixing": "learned"}
additions = st.fixed_dictionaries({}, optional={name: st.just(value) for name, value in ADDED.items()})


@st.composite
def splits(draw):
    asked, table = draw(clozes), collect(draw(facts))
    asked = pack_questions([*asked, replace(asked[0], question=asked[-1].question)])  # two share a story
    return Split(asked, table, retrieve(asked, table, draw(st.integers(0, 12)))[0])


def random_reader(config, build=new_reader):
    torch.manual_seed(0)
    reader = build(config, len(VOCABULARY))
    for weight in reader.parameters():
        weight.detach().normal_(0, 0.4)
    return reader


def scores(reader, split, rows):
    return reader(Batcher(split, VOCABULARY, CPU)(np.array(rows)))


def by_loops(reader, split, row):
    "One question's log-probabilities, from the paper: `nn.GRU` on each text alone, and a word at a time."
    config, asked = reader.config, split.questions

    def encode(words, start=None):
        return reader.bigru.gru(reader.embedding[VOCABULARY.rows(words)], start)

    keys, values = [], []
    for fact in (split.facts[place] for place in split.memory[row] if place >= 0):
        _, subject = encode(fact.subject.split())
        _, relation = encode([relation_word(fact.relation)], subject)
        _, object_ = encode(fact.object.split(), relation)
        keys.append((subject if config.memory == "subj-obj" else object_).flatten())
        values.append(object_.flatten())

    def side(state, name):
        if name == "ctx":
            return state
        known = (torch.stack(keys) @ state).softmax(0) @ torch.stack(values) if keys else 0 * state
        gamma = config.gamma
        if config.mixing == "learned":
            gamma = (reader.offset + state @ reader.gate[0] + known @ reader.gate[1]).sigmoid()
        return gamma * state + (1 - gamma) * known

    story, question = (asked.spelled(asked.span(window[row])) for window in (asked.story, asked.question))
    candidates = asked.spelled(asked.candidates[row])
    states, query = encode(story)[0], encode(question)[0][question.index(BLANK)]
    places = [n for n, word in enumerate(story) if word in candidates or config.pooling == "normalised-story"]
    names = ["ctx-ctx"] * 4 if config.weighting == "learned" else config.interactions.split(",")
    alpha = 0
    for name, weight in zip(names, getattr(reader, "weights", [1]), strict=True):
        d, q = name.split("-")
        term = torch.stack([side(states[n], d) @ side(query, q) for n in places])
        alpha = alpha + weight * (term.softmax(0) if config.pooling.startswith("normalised") else term)
    each = alpha.softmax(0) if config.pooling == "probabilities" else alpha
    sums = torch.stack([each[[story[n] == word for n in places]].sum() for word in candidates])
    return sums.log() if config.pooling == "probabilities" else sums.log_softmax(0)


def assert_as_by_loops(reader, split):
    found = scores(reader, split, range(len(split)))
    expected = [by_loops(reader, split, row) for row in range(len(split))]
    assert_close(found.exp(), pad_sequence([row.exp() for row in expected], batch_first=True), atol=1e-5, rtol=1e-4)
    losses = [sum(map(getitem, table, split.questions.answer)) for table in (found, expected)]
    gradients = [torch.autograd.grad(loss, list(reader.parameters()), materialize_grads=True) for loss in losses]
    assert_close(*gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("build", [KnReader, new_reader])
@given(config=configs, split=splits())
def test_the_knreader_follows_the_paper_in_scores_and_gradients(build, config, split):
    assert_as_by_loops(random_reader(config, build), split)


@pytest.mark.parametrize("build", [ASReader, new_reader])
@given(config=configs, split=splits())
def test_the_as_reader_is_the_plain_term_alone(build, config, split):
    assert_as_by_loops(random_reader(configure(**vars(config) | {"model": "as-reader"}), build), split)


@given(st.sampled_from(["normalised", "normalised-story"]), st.sampled_from(["none", "learned"]), splits())
def test_the_controls_with_no_facts(pooling, weighting, split):
    config = configure("smoke", model="as-reader", dropout=0, pooling=pooling, weighting=weighting)
    assert_as_by_loops(random_reader(config), split)


@pytest.mark.parametrize("settings", [{"pooling": "normalised-story"}, {"weighting": "learned"}])
def test_those_controls_are_refused_with_facts(settings):
    with pytest.raises(InputError, match="only for readers with no facts"):
        configure("smoke", model="knreader", **settings)


class OffTheFastPath(KnReader):
    def look_up(self, *arguments):
        return super().look_up(*arguments)


@pytest.mark.parametrize("network", [KnReader, OffTheFastPath])
@given(config=configs, split=splits())
def test_a_learned_gamma_on_either_path(network, config, split):
    assert_as_by_loops(random_reader(replace(config, mixing="learned"), partial(assemble, network)), split)


def methods_of(*classes):
    return sorted({name for one in classes for name, value in vars(one).items() if callable(value) and name[0] != "_"})


@pytest.mark.parametrize("step", [name for name in methods_of(*KnReader.__mro__[:3]) if name != "batcher"])
@pytest.mark.parametrize("where", ["class", "instance"])
def test_the_fast_path_bypasses_no_override(step, where):
    def refuse(*_):
        raise NotImplementedError

    network = type("Mine", (KnReader,), {step: refuse} if where == "class" else {})
    reader = assemble(network, configure("smoke"), len(VOCABULARY))
    if where == "instance":
        setattr(reader, step, refuse)
    with pytest.raises(NotImplementedError):
        reader(running_batch(VOCABULARY, FACTS))


def test_a_documented_subclass_keeps_the_fast_path_and_its_scores():
    class Mine(KnReader):
        def __init__(self, config, words):
            super().__init__(config, words)
            self.encoder = lambda vectors, padding: vectors.cumsum(1).repeat(1, 1, 2).tanh()
            self.attention = lambda states, keys: -states @ keys.mT

        def read(self, batch):
            reading = super().read(batch)
            return replace(reading, terms=2 * reading.terms)

    config, batch = configure("smoke", dropout=0), running_batch(VOCABULARY, FACTS)
    plain, fast = random_reader(config, Mine), random_reader(config, quickened(Mine))
    assert isinstance(fast, FastKnReader) and not fast.has_own_steps()
    assert_close(fast(batch), plain(batch))


def test_a_normalised_reader_points_with_its_own_attention():
    def pointing(**settings):
        reader = random_reader(configure("smoke", model="as-reader", **settings))
        [(_, looks)] = attention_of(Trained(reader, VOCABULARY, "sample"), running_split())
        return looks["pointing"]

    for pooling in ("normalised", "normalised-story"):
        assert_close(pointing(pooling=pooling), pointing(pooling="probabilities"))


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
    words, asked = cloze.story.split(), cloze.question.split()
    story, question = (VOCABULARY.rows(text).tolist() for text in (words, asked))
    blank, places = asked.index(BLANK), [n for n, word in enumerate(words) if word in cloze.options]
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
