import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import example, given
from hypothesis import strategies as st

from rlweave.envs.spaces import Codec, space_from_data, space_to_data
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.errors import ConfigError
from rlweave.framework.files import read_file, write_file
from rlweave.framework.tree import flatten

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["float16", "float32", "float64", "bool", *INTEGERS]
KEYS = ["keys", "values", "items", "shape", "a.b", "a", "", " ", "_x", "é", 0, 7]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


def box(shape, dtype, low):
    if dtype == "bool":
        return spaces.Box(0, 1, shape, bool)
    low = abs(low) if dtype.startswith("u") else low
    return spaces.Box(low, low + 5, shape, dtype)


def multi_discrete(shape, start):
    sizes = 1 + np.arange(np.prod(shape)).reshape(shape) % 4
    return spaces.MultiDiscrete(sizes, start=start - sizes)


offsets = st.integers(-9, 9)
discrete_leaves = st.one_of(
    st.builds(
        spaces.Discrete, st.integers(1, 5), start=offsets, dtype=st.sampled_from(INTEGERS[:4])
    ),
    st.builds(multi_discrete, shapes.filter(len), offsets),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | shapes.filter(len)),
)
any_space = st.recursive(
    st.builds(box, shapes, st.sampled_from(DTYPES), offsets) | discrete_leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(KEYS), inner, min_size=1, max_size=3).map(
            lambda children: spaces.Dict(list(children.items()))
        )
    ),
    max_leaves=5,
)
EVERYTHING = spaces.Tuple(
    [
        spaces.Dict([(key, box((), dtype, -2)) for key, dtype in zip(KEYS, DTYPES, strict=True)]),
        spaces.Dict({"keys": spaces.Dict({"values": spaces.Discrete(3, start=-1)})}),
        spaces.Tuple([box((2, 2), dtype, 3) for dtype in DTYPES]),
    ]
)


def parts(space, value, path=()):
    """The reference: each leaf's path, space and value."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        return [x for key in keys for x in parts(space[key], value[key], (*path, str(key)))]
    return [(path, space, np.asarray(value))]


@given(any_space, st.booleans())
@example(EVERYTHING, False)
@example(EVERYTHING, True)
def test_values_survive_the_trip_through_a_batch(space, is_action):
    space.seed(0)
    values, codec = [space.sample() for _ in range(3)], Codec(space, is_action=is_action)
    stacked = [np.stack(leaf) for leaf in zip(*map(codec.read, values), strict=True)]
    batch = as_batch(codec.to_tree(stacked))
    tensors, arrays = flatten(as_dict(batch)), codec.from_tree(as_arrays(batch))
    batched = codec.to_batched_value(arrays)
    assert batch_space(space, 3).contains(batched)
    from_batched = list(iterate(batch_space(space, 3), batched))
    for row, back in enumerate(codec.to_values(arrays)):
        assert space.contains(back)
        trips = (parts(space, value) for value in (values[row], back, from_batched[row]))
        for (path, leaf, sent), (*_, got), (*_, vectored) in zip(*trips, strict=True):
            assert tensors[path].dtype not in (torch.float64, torch.float16, torch.uint16)
            assert (got.dtype, got.shape) == (leaf.dtype, leaf.shape)
            for result in (tensors[path][row].numpy(), got, vectored):
                np.testing.assert_array_equal(result.astype(np.float32), sent.astype(np.float32))


@given(any_space)
@example(EVERYTHING)
@example(spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])))
def test_a_space_survives_a_file(tmp_path_factory, space):
    path = tmp_path_factory.getbasetemp() / "space.pt"
    write_file(path, "space", space_to_data(space))
    back = space_from_data(read_file(path, "space"))
    assert back == space
    assert repr(back) == repr(space)  # the order of keys too


@given(any_space, st.integers(0, 99))
@example(EVERYTHING, 0)
def test_samples_are_in_the_space_and_legal(space, seed):
    codec, rng = Codec(space, is_action=True), np.random.default_rng(seed)
    elements = []  # the values of each discrete element
    for _, leaf, _ in parts(space, space.sample()):
        if isinstance(leaf, spaces.MultiBinary):
            elements += [range(2)] * int(np.prod(leaf.shape))
        elif not isinstance(leaf, spaces.Box):
            sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
            elements += [range(a, a + n) for a, n in zip(np.ravel(leaf.start), sizes, strict=True)]
    legal = [set(rng.choice(values, 2).tolist()) for values in elements]
    flags = [v in allowed for values, allowed in zip(elements, legal, strict=True) for v in values]
    tree = codec.sample(rng, 8, np.array([flags] * 8, bool))
    for row, value in enumerate(codec.to_values(codec.from_tree(tree))):
        assert space.contains(value)
        chosen = []
        for path, leaf, part in parts(space, value):
            np.testing.assert_allclose(flatten(tree)[path][row], part.astype(float), atol=0.01)
            chosen += [] if isinstance(leaf, spaces.Box) else part.ravel().tolist()
        assert all(x in allowed for x, allowed in zip(chosen, legal, strict=True))


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (), np.int32)])
def test_whole_numbers_are_sampled_evenly(space):
    codec = Codec(space, is_action=True)
    values = np.array(codec.to_values([codec.sample(np.random.default_rng(0), 6000, None)]))
    np.testing.assert_allclose(np.bincount(values + 1) / 6000, 1 / 3, atol=0.03)


def test_samples_of_half_bounded_elements_do_not_pile_up_on_the_bound():
    space = spaces.Box(np.float32([5, -np.inf, -np.inf]), np.float32([np.inf, -5, np.inf]))
    values = Codec(space, is_action=True).sample(np.random.default_rng(0), 500, None)
    assert (values[:, 0] > 5).all()
    assert (values[:, 1] < -5).all()
    np.testing.assert_allclose(values.std(0), [0.6, 0.6, 1], atol=0.1)


def test_actions_are_clipped_and_rounded():
    space = spaces.Tuple(
        [spaces.Box(-0.1, 0.1, (2,), np.float64), spaces.Box(0, 9, (3,), np.uint8)]
    )
    (value,) = Codec(space, is_action=True).to_values(
        [np.float32([[-3, 3]]), np.float32([[-4, 2.6, 300]])]
    )
    assert (value[0].tolist(), value[1].tolist()) == ([-0.1, 0.1], [0, 3, 9])


def test_a_mask_may_be_flat_or_nested():
    children = {"a": spaces.Discrete(2), "b": spaces.Box(0, 1), "c": spaces.MultiDiscrete([1, 2])}
    codec = Codec(spaces.Dict(children), is_action=True)
    for mask in ([0, 1, 1, 1, 0], {"c": ([1], [1, 0]), "b": None, "a": [0, 1]}):
        assert codec.flat_mask(mask).tolist() == [False, True, True, True, False]
    for mask in ([1, 1], {"other": [1]}, None):
        with pytest.raises(ConfigError, match="5 discrete values"):
            codec.flat_mask(mask)


@pytest.mark.parametrize(
    "inner",
    [
        spaces.Text(3),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Dict([(1, spaces.Discrete(2)), ("1", spaces.Discrete(2))]),
    ],
)
def test_an_unusable_subspace_is_named(inner):
    with pytest.raises(ConfigError, match=r"obs\['outer'\]\[0\] is .*wrap the environment"):
        Codec(spaces.Dict({"outer": spaces.Tuple([inner])}))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"x": [1, 2, 3]}, r"obs\['x'\] has shape \(3,\)"),
        ({"y": [1, 2]}, "does not fit its space"),
        ({"x": [0.5, 1]}, "holds 0.5"),
        ({"x": [1, 300]}, "holds 300"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, message):
    with pytest.raises(ConfigError, match=message):
        Codec(spaces.Dict({"x": spaces.Box(0, 255, (2,), np.uint8)})).read(value)
