"""A model as a list of name patterns."""

import re
from collections import Counter

import pytest
from click import unstyle
from hypothesis import given, settings
from hypothesis import strategies as st
from report.pictures import blocks, lora, parameter

from gradlint.core.observation import Status, Trace
from gradlint.report import patterns, terminal, tree

LEARNING, FROZEN, UNREACHED = Status.LEARNING, Status.FROZEN, Status.UNREACHED


def rows(parameters):
    return [(row.name, *row.statuses) for row in patterns.build(tree.build(parameters))[0].children]


def only(parameters, chosen):
    return [each if re.search(chosen, each.name) else parameter(each.name, FROZEN) for each in parameters]


def test_the_terminal_names_each_adapter_once():
    assert unstyle(terminal.full([], Trace(parameters=lora(24)))).splitlines()[2:-1] == [
        "base_model.model",
        "├ model.layers.*.self_attn.q_proj.lora_A x24  ✓ learning  1.0e-02  ████████████",
        "├ model.layers.*.self_attn.q_proj.lora_B x24  ✓ learning  1.0e-02  ████████████",
        "├ model.layers.*.self_attn.v_proj.lora_A x24  ✓ learning  1.0e-02  ████████████",
        "├ model.layers.*.self_attn.v_proj.lora_B x24  ✓ learning  1.0e-02  ████████████",
        "└ everything else                             ■ frozen",
    ]


@pytest.mark.parametrize(
    ("adapted", "label"),
    [
        (range(20, 24), "20-23"),
        ([7], "7"),
        (range(1, 24), "1-23"),
        (range(0, 24, 2), "0,2,4,…,22"),
        ([0, 2, 3, 7, 11, 13, 19, 23], "0,2-3,7,11,13,19,23"),
    ],
)
def test_a_pattern_says_which_layers(adapted, label):
    assert rows(lora(24, adapted))[0] == (f"model.layers.{label}.self_attn.q_proj.lora_A", LEARNING)


def test_trouble_comes_first_and_leaves_the_pattern():
    parameters = [
        parameter(each.name, UNREACHED) if ".7.self_attn.q_proj.lora" in each.name else each
        for each in lora(24)
    ]
    assert rows(parameters)[1:3] == [
        ("model.layers.7.self_attn.q_proj.lora_B", UNREACHED),
        ("model.layers.0-6,8-23.self_attn.q_proj.lora_A", LEARNING),
    ]


def test_a_whole_part_is_one_row_and_a_few_frozen_ones_are_named():
    model = [parameter("embed.weight"), *blocks(6), parameter("head.weight"), parameter("head.bias")]
    assert rows(only(model, "blocks|head")) == [("blocks.*", LEARNING), ("head", LEARNING), ("embed", FROZEN)]
    assert rows(only(model, r"blocks\.[45]")) == [
        ("blocks.4-5", LEARNING),
        *((name, FROZEN) for name in ("embed", "blocks.0-3", "head")),
    ]


def test_many_patterns_share_rows():
    names = [f"unet.{n}.attn{a}.to_{p}" for n in range(40) for a in "12" for p in "qkvo"]
    model = [parameter(f"{name}.{part}.weight") for name in names for part in ("base", "A", "B", "scale")]
    listed, left_out = patterns.build(tree.build(only(model, r"\.(A|B|scale)\.")))
    first = listed.children[0]
    assert (first.name, first.repeats, len(first.members)) == ("unet.*.attn1.to_q.{A,B,scale}", 120, 40)
    assert (len(listed.children), left_out) == (9, 0)


def test_a_limit_keeps_a_row_of_each_status():
    lost = [
        parameter(f"m{number}x.w{number}x.{name}", s)
        for number in range(99)
        for name, s in [("a", UNREACHED), ("b", FROZEN)]
    ]
    listed, left_out = patterns.build(tree.build([*lost, parameter("head.weight")]))
    assert [row.name for row in listed.children[-3:]] == ["head", "… 84 more", "everything else"]
    assert left_out == len(listed.children[-2].parameters) == 84


def test_the_tree_stays_where_it_says_it_all():
    assert not patterns.are_needed(tree.build(blocks(12)))
    assert not patterns.are_needed(tree.build(blocks(12, unreached="blocks.7.attn")))
    assert patterns.are_needed(tree.build(only(blocks(12, unreached="blocks.7.attn"), "attn|up")))
    assert patterns.are_needed(tree.build(only(blocks(12, unreached="blocks"), "attn.out")))


def test_trouble_that_differs_in_each_of_many_layers_is_still_named():
    names = [(f"layers.{n}.experts.{e}.w", e == n) for n in range(60) for e in range(64)]
    parameters = [parameter(name, UNREACHED if is_idle else LEARNING) for name, is_idle in names]
    assert re.search(r"\b3\.experts\.3 +✗", unstyle(terminal.full([], Trace(parameters=parameters))))


def matches(pattern, name):
    """As a reader takes it."""

    def fits(shown, real):
        if shown == "*" or not shown[0].isdigit():
            return real.isdigit() if shown == "*" else real in shown.strip("{}").split(",")
        bounds = [each.split("-") for each in shown.split(",")]
        return real.isdigit() and any(int(each[0]) <= int(real) <= int(each[-1]) for each in bounds)

    return all(map(fits, pattern.split("."), name.split(".")))


NAMES = st.tuples(*map(st.sampled_from, ["ab", "0123", "xy", "012", "vw"])).map(".".join)


@settings(deadline=None, derandomize=True, database=None)
@given(st.dictionaries(NAMES, st.sampled_from([LEARNING, FROZEN, UNREACHED]), min_size=2, max_size=60))
def test_each_pattern_matches_its_own_parameters_and_no_others(statuses):
    root = tree.build([parameter(*each) for each in statuses.items()])
    listed = patterns.build(root)[0].children
    assert Counter(each.name for row in listed for each in row.parameters) == Counter(statuses.keys())
    for row in (each for each in listed if " " not in each.name):
        matched = {name for name in statuses if matches(row.name, root.within(name))}
        assert matched == {each.name for each in row.parameters}
        assert len(row.statuses) == 1


@pytest.mark.parametrize(
    "names", [["a", "a.b", "a.b"], [""], ["..", "."], ["a." * 5000], ["9" * 5000, "²"], ["l.01.w", "l.1.w"]]
)
def test_odd_names_lose_no_parameter(names):
    listed, _ = patterns.build(tree.build([parameter("a.other", FROZEN), *map(parameter, names)]))
    assert sum(len(row.parameters) for row in listed.children) == len(names) + 1
