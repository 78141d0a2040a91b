"""The tree, and the gradient sizes that are drawn on it."""

import math

import pytest
from report.pictures import blocks, parameter

from gradlint.core.observation import Status
from gradlint.report import gradients, marks, tree


def outline(part):
    return [(child.name, child.repeats) for child in part.children]


def named(*names):
    return tree.build([parameter(name) for name in names])


def test_chains_are_merged():
    root = named("base.model.embed.table.weight", "base.model.head.weight", "base.model.head.bias")
    assert root.name == "base.model"
    assert outline(root) == [("embed.table.weight", 1), ("head", 1)]


def test_repeated_layers_are_grouped_and_an_odd_one_stands_out():
    assert outline(tree.build(blocks(12))) == [("blocks.0-11", 12)]
    root = tree.build(blocks(12, unreached="blocks.7.attn.out"))
    assert outline(root) == [("blocks.0-6,8-11", 11), ("blocks.7", 1)]
    assert [len(part.parameters) for part in root.children] == [88, 8]
    assert [part.hides_trouble for part in root.children] == [False, True]


def test_layers_of_another_size_or_structure_stay_apart():
    root = tree.build([*map(parameter, ["fc1.w", "fc2.w", "fc3.v"]), parameter("fc4.w", size=1)])
    assert outline(root) == [("fc1-2.w", 2), ("fc3.v", 1), ("fc4.w", 1)]


def test_groups_nest():
    root = named(*(f"layers.{layer}.experts.{expert}.w" for layer in range(3) for expert in range(4)))
    assert outline(root) == [("layers.0-2.experts.0-3.w", 12)]


def test_a_long_list_of_members_is_shortened():
    assert outline(named(*(f"{number}.w" for number in range(0, 40, 2)))) == [("0,2,4,…,38.w", 20)]


@pytest.mark.parametrize(
    "names", [["a", "a.b", "a.b"], [""], ["..", "."], ["a." * 5000], ["9" * 5000, "²"], ["l01.w", "l1.w"]]
)
def test_odd_names_lose_no_parameter(names):
    root = named("other", *names)
    assert sum(len(part.parameters) for part in root.children) == len(names) + 1


def test_a_limit_keeps_the_rarest_trouble_and_every_count():
    common = [parameter(f"m{number}x.w", Status.UNREACHED) for number in range(100)]
    root, left_out = tree.limited(tree.build([*common, parameter("last.w", Status.ZERO)]), 3)
    assert [part.name for part in root.children] == ["m0x.w", "m1x.w", "last.w", "… 98 more"]
    assert left_out == len(root.children[-1].parameters) == 98


def test_each_status_has_a_glyph_of_its_own():
    assert len({marks.MARKS[status].glyph for status in Status}) == len(Status)


def test_each_member_of_a_group_has_its_place_on_a_log_scale():
    sizes = [1e-7, 1e-4, 1.0, None, 0.0, math.inf, math.nan]
    parameters = [parameter(f"layers.{number}.w", gradient=size) for number, size in enumerate(sizes)]
    (group,) = tree.build(parameters).children
    scale = gradients.Scale.of(parameters)
    assert str(scale) == "log scale, 1e-7 to 1e0"
    assert scale.sparkline(group.members, 16) == "▁▄█·0!!"
    assert scale.sparkline(group.members, 4) == "▄█!!"
    figures = ["1.0e-07", "1.0e-04", "1.0e+00", "", "0", "inf", "nan"]
    assert [gradients.figure(size) for size in sizes] == figures


def test_layers_are_members_of_lists_and_modules_outside_them():
    parameters = [parameter("embed.weight"), *blocks(2), parameter("0.mlp.1.w"), parameter("scale")]
    names = ["embed", "blocks.0", "blocks.1", "0", "scale"]
    assert [layer.name for layer in gradients.layers(parameters, 48)] == names
    assert [layer.name for layer in gradients.layers(parameters, 2)] == ["embed to blocks.1", "0 to scale"]
