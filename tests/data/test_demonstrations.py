from collections import Counter
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data.demonstrations import Demonstrations
from rlweave.data.pairs import SnippetPairs
from rlweave.framework import ConfigError, StateError
from tests.datasets import LINE, PUSH, episode, labelled


def test_ranks_follow_the_returns_unless_they_are_given():
    shown = labelled([1, 6, 1, 2])
    assert shown.returns.tolist() == [0, 6, 2, 6]
    assert shown.ranks.tolist() == [0, 2, 1, 2]
    assert labelled([1, 6, 1], [0.5, -3, 70]).ranks.tolist() == [1, 0, 2]


def test_the_best_share_keeps_ties_together_and_is_never_empty():
    shown = labelled([1] * 5, [3, 1, 3, 2, 2])
    kept = [shown.best(share).returns.tolist() for share in (0, 0.4, 0.6, 1)]
    assert kept == [[0, 2], [0, 2], [0, 2, 3, 4], [0, 1, 2, 3, 4]]


def test_a_split_spreads_over_the_ranks_and_shares_no_episode():
    rest, held = labelled([1] * 10).split(0.2)
    assert held.returns.tolist() == [2, 7]
    assert rest.returns.tolist() == [0, 1, 3, 4, 5, 6, 8, 9]
    for few, share in ((labelled([1] * 3), 0.2), (labelled([1] * 10), 1)):
        with pytest.raises(ConfigError, match="record more episodes, or hold none out"):
            few.split(share)


@pytest.mark.parametrize(
    ("episodes", "ranks", "message"),
    [
        ([], None, "no episodes"),
        ([episode([(0, 0)])], None, "at least one step"),
        ([episode([(0, 0), (np.nan, 0)])], None, "episode 0: its next_obs is not finite"),
        ([{"obs": np.zeros((1, 2))}], None, "episode 0: it has no action"),
        ([episode([(0, 0)] * 2)], [1, 2], "ranks must be 1 finite"),
    ],
)
def test_bad_episodes_are_named(episodes, ranks, message):
    with pytest.raises(ConfigError, match=message):
        Demonstrations(LINE, PUSH, episodes, ranks=ranks)


def test_an_observations_bounds_may_differ_but_not_an_actions():
    shown = labelled([1])
    shown.require_fit(
        SimpleNamespace(observation_space=gym.spaces.Box(0, 1, (2,), np.float64), action_space=PUSH)
    )
    with pytest.raises(ConfigError, match="dataset's observation space"):
        shown.require_fit(
            SimpleNamespace(observation_space=gym.spaces.Box(0, 1, (3,)), action_space=PUSH)
        )
    with pytest.raises(ConfigError, match="dataset's action space"):
        shown.require_fit(
            SimpleNamespace(observation_space=LINE, action_space=gym.spaces.Box(-2, 2, (1,)))
        )


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3)), max_size=5),
    st.integers(1, 6),
    st.integers(0, 6),
    st.booleans(),
)
def test_snippets_stay_inside_episodes_of_different_rank(others, fewest, more, ordered):
    lengths, ranks = zip((2, 0), (9, 1), *others, strict=True)
    limits = fewest, fewest + more
    pairs = SnippetPairs(labelled(lengths, ranks), 20, members=2, lengths=limits, ordered=ordered)
    batch = pairs.sample(10)
    assert batch.obs.shape[:3] == (2, 10, 2)
    for obs, valid in zip(batch.obs.flatten(0, 1), batch.valid.flatten(0, 1), strict=True):
        worse, better = (obs[side][valid[side]].int().tolist() for side in (0, 1))
        for snippet in (worse, better):
            number, first = snippet[0]
            assert snippet == [[number, first + t] for t in range(len(snippet))]
            assert first >= 1  # states that a step reached
        assert ranks[worse[0][0]] < ranks[better[0][0]]
        shortest = min(lengths[worse[0][0]], lengths[better[0][0]])
        assert min(fewest, shortest) <= len(worse) == len(better) <= fewest + more
        assert not ordered or better[0][1] >= worse[0][1]


def test_every_pair_of_episodes_and_every_place_is_drawn_evenly():
    pairs = SnippetPairs(labelled([3] * 4, [2, 0, 1, 1]), 6000, lengths=(2, 2))
    firsts = pairs.obs[pairs._starts[0]].astype(int)
    counts = Counter(map(tuple, firsts[..., 0].tolist()))
    assert counts.keys() == {(1, 0), (1, 2), (1, 3), (2, 0), (3, 0)}
    assert all(abs(count - 1200) < 120 for count in counts.values())
    assert np.unique(firsts[..., 1]).tolist() == [1, 2]
    assert firsts[..., 1].mean() == pytest.approx(1.5, abs=0.03)


def test_whole_episodes_keep_their_own_lengths():
    pairs = SnippetPairs(labelled([4, 2], [0, 1]), 3, lengths=None)
    assert pairs.sample(1).valid.int().tolist() == [[[[1, 1, 1, 1], [1, 1, 0, 0]]]]
    assert pairs.sums(pairs.obs[:, 1]).tolist() == [[[1 + 2 + 3 + 4, 1 + 2]] * 3]


def test_each_member_has_its_own_pairs():
    pairs = SnippetPairs(labelled([50] * 4), 1, members=3, lengths=(5, 5))
    obs = pairs.sample(2).obs
    assert obs[:, 0].equal(obs[:, 1])
    assert len(obs[:, 0].unique(dim=0)) == 3


def test_pairs_resume_only_on_the_same_demonstrations():
    def made(ranks):
        return SnippetPairs(labelled([9] * 3, ranks), 50, lengths=(2, 4))

    first, second = made([0, 1, 2]), made([0, 1, 2])
    first.sample(5)
    second.load_state_dict(first.state_dict())
    assert first.sample(5).obs.equal(second.sample(5).obs)
    with pytest.raises(StateError, match="demonstrations have changed"):
        made([0, 2, 1]).load_state_dict(first.state_dict())


def test_pairs_that_cannot_be_drawn():
    with pytest.raises(ConfigError, match="all 2 episodes have the same rank"):
        SnippetPairs(labelled([3, 3], [1, 1]), 5)
    with pytest.raises(ConfigError, match=r"shortest snippet \(5\) is longer"):
        SnippetPairs(labelled([3, 3]), 5, lengths=(5, 4))
    with pytest.raises(ConfigError, match="at most 10,000,000 pairs"):
        SnippetPairs(labelled([3, 3]), 10**12)
