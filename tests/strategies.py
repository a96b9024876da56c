"""Small random questions and facts, over so few words that they collide all the time."""

from hypothesis import strategies as st

from knreader.core.readers import Fact
from knreader.data.cbt import from_tokens
from knreader.data.text import BLANK

WORDS = "hen hens Hen fox foxes egg laid lay barn ran run the of will can , red".split()
words = st.sampled_from(WORDS)
sentence = st.lists(words, min_size=1, max_size=6).map(tuple)
node = st.lists(words, min_size=1, max_size=3).map(lambda parts: " ".join(parts).lower())
facts = st.lists(st.builds(Fact, node, st.sampled_from(["HasA", "IsA"]), node), min_size=1, max_size=30, unique=True)


@st.composite
def cloze(draw):
    candidates = draw(st.lists(words, min_size=2, max_size=4, unique=True))
    story = draw(st.permutations([*draw(st.lists(sentence, max_size=3)), *((word,) for word in candidates)]))
    question = draw(st.permutations([*draw(sentence), BLANK]))
    return from_tokens(tuple(story), tuple(question), tuple(candidates), draw(st.sampled_from(candidates)))


clozes = st.lists(cloze(), min_size=1, max_size=5)
