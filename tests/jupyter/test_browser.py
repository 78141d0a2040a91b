"""The picture in real JupyterLab, in Chromium.

GRADLINT_SCREENSHOTS names a folder to save screenshots in.
"""

import os
import re
from pathlib import Path

import pytest
from lab import IN_A_BROWSER, PATIENCE, chromium, jupyterlab
from nbformat.v4 import new_code_cell, new_output
from playwright.sync_api import expect
from report.pictures import HOSTILE, lora, parameter, troubled

from gradlint.core.observation import Status, Trace
from gradlint.report import html

pytestmark = IN_A_BROWSER

MODEL = """\
%load_ext gradlint
import torch
from torch import nn
import torch.nn.functional as F

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 32)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)))
        self.heads = nn.ModuleDict({"label": nn.Linear(32, 10), "value": nn.Linear(32, 1)})

    def forward(self, tokens):
        hidden = self.blocks(self.embed(tokens))
        return self.heads["label"](hidden), self.heads["value"](hidden)

torch.manual_seed(0)
model = Net()
model.embed.requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens, labels, returns = torch.randint(1000, (64,)), torch.randint(10, (64,)), torch.randn(64, 1)"""
TRAINING = """\
for step in range(5):
    logits, values = model(tokens)
    label_loss = F.cross_entropy(logits, labels)
    value_loss = F.mse_loss(values.detach(), returns)
    loss = label_loss + 0.5 * value_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""
WITH_HOSTILE_TEXT = f"""\
%gradcheck
odd = nn.Sequential(nn.Linear(2, 2))
odd.add_module({HOSTILE!r}, nn.Linear(2, 1))
first, second = odd(torch.ones(2)).sum(), odd(torch.zeros(2)).sum()
total = first + second.detach()  # {HOSTILE}
total.backward()"""

LORA = """\
%load_ext gradlint
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_attention_heads=2)
model = get_peft_model(LlamaForCausalLM(LlamaConfig(num_hidden_layers=24, **sizes)), LoraConfig(r=2))
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(64, (2, 8))"""
LORA_TRAINING = """\
%gradcheck
for step in range(2):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()"""
SCORER = """\
class Scorer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).detach()"""
SCORING = """\
%gradcheck
loss = model(ids, labels=ids).loss + 0.1 * scorer(torch.ones(2)).sum() + model(ids).logits.mean()
loss.backward()"""
ADAPTED = [
    *(LORA, LORA_TRAINING, "%gradcheck --state model"),
    *(SCORER, "scorer = Scorer(2, 1)", SCORER.removesuffix(".detach()"), SCORING),
]

# With every fold open: the text that is clipped or lies beyond the picture, and what scrolls sideways.
OVERFLOWS = """root => {
    const folds = [...root.querySelectorAll("details:not([open])")], found = [];
    folds.forEach(each => each.open = true);
    const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), edges = root.getBoundingClientRect();
    while (texts.nextNode()) {
        const range = new Range(), text = texts.currentNode.data.trim();
        range.selectNode(texts.currentNode);
        const box = range.getBoundingClientRect();
        if (text.length > 1 && (box.right > edges.right + 5 || box.left < edges.left - 1)) found.push(text);
    }
    for (const each of [document.documentElement, root.parentElement, ...root.querySelectorAll("*")]) {
        const isClipped = getComputedStyle(each).overflowX == "hidden";
        if (!isClipped && each.matches("div, pre, html") && each.scrollWidth > each.clientWidth + 5)
            found.push(each.outerHTML.slice(0, 200));
    }
    folds.forEach(each => each.open = false);
    return found;
}"""

# Each piece of visible text with its contrast as WCAG defines it, after blending opacity and backgrounds.
CONTRASTS = """root => {
    const pixel = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const paint = (colour, opacity) => {
        [pixel.fillStyle, pixel.globalAlpha] = [colour, opacity];
        pixel.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map(value => value / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const found = [], texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode.data.trim(), element = texts.currentNode.parentElement, styles = [];
        if (!text || !element.checkVisibility()) continue;
        for (let each = element; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
        let behind = paint("white", 1), opacity = 1;
        for (const style of styles) behind = paint(style.backgroundColor, opacity *= style.opacity);
        const ink = paint(styles.at(-1).color, opacity);
        found.push([text, Math.max(ink / behind, behind / ink)]);
    }
    return found;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with jupyterlab(browser, tmp_path_factory.mktemp("lab")) as open_notebook:
        yield open_notebook


@pytest.fixture(scope="module")
def live(lab):
    """Two reports from a real kernel; the second has hostile text."""
    page = lab("live", [new_code_cell(code) for code in (MODEL, TRAINING, "%gradcheck", WITH_HOSTILE_TEXT)])
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.locator(".gradlint")).to_have_count(2, timeout=PATIENCE * 1000)
    return page


@pytest.fixture(scope="module")
def adapted(lab):
    """A healthy LoRA model of 24 layers, its state after the loop, and a term cut by an outdated class."""
    page = lab("adapted", list(map(new_code_cell, ADAPTED)))
    page.set_viewport_size({"width": 1000, "height": 4000})
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.locator(".gradlint")).to_have_count(3, timeout=PATIENCE * 1000)
    return page


@pytest.fixture(scope="module")
def saved(lab):
    """The same from someone else's notebook, whose output JupyterLab sanitises."""
    pages = [html.render(*troubled()), html.render(*troubled(HOSTILE)) + "<p>$z$</p><style></style>"]
    outputs = [new_output("display_data", {"text/html": page}) for page in pages]
    page = lab("saved", [new_code_cell("%gradcheck", outputs=[output]) for output in outputs])
    page.locator("mjx-container").first.wait_for(state="attached")  # MathJax has been through the page
    assert not page.locator(".jp-RenderedHTML > style").count()
    return page


@pytest.fixture(params=["saved", "live"])
def page(request):
    return request.getfixturevalue(request.param)


def report(page, number=0):
    found = page.locator(".gradlint").nth(number)
    found.evaluate("element => element.scrollIntoView({block: 'center'})")
    return found


def row(picture, name):
    """The first row of the tree with this name."""
    return picture.locator("summary, div:has(> span[style*=float])").filter(has_text=name).first


def screenshot(element, name):
    if folder := os.environ.get("GRADLINT_SCREENSHOTS"):
        element.screenshot(path=Path(folder) / f"{name}.png")


def test_the_tree_folds_on_a_click(page):
    group = row(report(page), "blocks.0-")
    inside = group.locator("..").locator("summary + div > *").first
    expect(group).to_be_visible()
    expect(inside).to_be_hidden()
    group.click()
    expect(inside).to_be_visible()
    group.click()
    expect(inside).to_be_hidden()


def test_hostile_names_and_source_stay_text(page):
    picture = report(page, 1)
    expect(row(picture, HOSTILE)).to_be_visible()
    expect(picture.locator("pre").filter(has_text=HOSTILE)).to_be_visible()
    assert not picture.locator("img, mjx-container").count()
    assert page.evaluate("window.hacked") is None


@pytest.mark.parametrize("theme", ["Dark", "Light"])
@pytest.mark.parametrize("page", ["saved", "live", "adapted"], indirect=True)
def test_text_has_enough_contrast(page, theme, request):
    name = f"JupyterLab {theme}"
    page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", name)
    page.locator(f"body[data-jp-theme-name='{name}']").wait_for(state="attached")
    page.locator("#jupyterlab-splash").wait_for(state="detached")
    picture = report(page)
    screenshot(
        picture.locator("xpath=ancestor::*[contains(@class, 'jp-CodeCell')]"), request.node.callspec.id
    )
    contrasts = [each for shown in page.locator(".gradlint").all() for each in shown.evaluate(CONTRASTS)]
    assert len(contrasts) > 20
    # WCAG AA asks for 4.5 of text, and 3 of a graphic such as a glyph.
    assert [(text, ratio) for text, ratio in contrasts if ratio < (4.5 if _is_words(text) else 3)] == []


def _is_words(text):
    return len(text) > 1 and text.isascii()


def test_a_cut_links_to_its_finding_in_the_same_output(page):
    page.set_viewport_size({"width": 1000, "height": 300})
    try:
        picture = report(page, 1)
        link, card = picture.get_by_role("link"), picture.locator("> div").filter(has_text=HOSTILE).first
        expect(link).to_have_count(1)
        link.evaluate("element => element.scrollIntoView()")
        expect(card.get_by_text("GL101")).not_to_be_in_viewport()
        link.click()
        expect(card.get_by_text("GL101")).to_be_in_viewport()
    finally:
        page.set_viewport_size({"width": 1000, "height": 1200})


def test_a_real_run_marks_each_part(live):
    picture = report(live)
    expect(row(picture, "embed.weight")).to_contain_text("■ frozen")
    expect(row(picture, "x12")).to_contain_text("✓ learning")
    expect(row(picture, re.compile(r"value(?!s)"))).to_contain_text("✗ unreached")
    expect(picture).to_contain_text("Largest gradient by layer")


def test_a_real_run_shows_the_terms(live):
    picture = report(live)
    expect(picture).to_contain_text("✓ reaches 26 tensors")
    expect(picture).to_contain_text("cut at In[2]:4:29")


def test_the_adapters_are_named_without_a_click(adapted):
    for number, status in enumerate(["✓ learning", "○ trainable"]):
        picture = report(adapted, number)
        for name in ("q_proj.lora_A", "q_proj.lora_B", "v_proj.lora_A", "v_proj.lora_B"):
            expect(found := row(picture, f"layers.*.self_attn.{name} x24")).to_be_visible()
            expect(found).to_contain_text(status)
        expect(row(picture, "lm_head")).to_be_hidden()
        picture.get_by_text("The whole tree").click()
        expect(row(picture, "lm_head")).to_be_visible()
    expect(picture).to_contain_text("AdamW holds 96 of 96 trainable parameters, and has stepped all")


def test_each_term_of_a_line_is_marked_and_an_outdated_class_is_named(adapted):
    picture = report(adapted, 2)
    expect(picture.locator("> div").first).to_contain_text("In[6] has changed Scorer, but scorer still uses")
    expect(picture.get_by_role("link")).to_have_text("In[4]:3:16")
    marked = picture.locator("tt > b[style*=background]")
    terms = ["model(ids, labels=ids)", "0.1 * scorer(torch.ones(2)).sum()", "model(ids).logits.mean()"]
    expect(marked).to_have_text(terms)
    first, cut, last = (each.evaluate("e => getComputedStyle(e).backgroundColor") for each in marked.all())
    assert first == last != cut


def assert_fits(picture):
    assert picture.evaluate(OVERFLOWS) == []
    for ends in picture.locator("small").all():
        first, last = (each.bounding_box() for each in ends.locator("span").all())
        assert first["x"] + first["width"] + 10 < last["x"]


@pytest.mark.parametrize("page", ["saved", "live", "adapted"], indirect=True)
def test_nothing_scrolls_sideways_in_a_narrow_notebook(page, request):
    before = page.viewport_size
    page.set_viewport_size({"width": 400, "height": 8000})
    try:
        page.wait_for_function("document.querySelector('.gradlint').clientWidth < 400")
        for number, picture in enumerate(page.locator(".gradlint").all()):
            screenshot(picture, f"narrow-{request.node.callspec.id}-{number}")
            assert_fits(picture)
    finally:
        page.set_viewport_size(before)


def long_names():
    """With more layers than the chart has bars, so that each of its ends names two."""
    names = ["the_first_embedding_of_the_encoder.weight", *(each.name for each in lora(200)), "z" * 300]
    return [], Trace(parameters=[parameter(n, Status.ZERO if "lora" in n else Status.FROZEN) for n in names])


@pytest.mark.parametrize("make", [troubled, lambda: troubled("x" * 300), long_names])
def test_nothing_scrolls_sideways_in_a_narrow_page(browser, make):
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.set_content(html.page(*make()))
    assert_fits(page.locator(".gradlint"))
    page.close()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_stands_alone(browser, scheme, tmp_path):
    (tmp_path / "report.html").write_text(html.page(*troubled()))
    page = browser.new_page(color_scheme=scheme, viewport={"width": 1000, "height": 300})
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    screenshot(page.locator("html"), f"page-{scheme}")
    page.get_by_role("link").click()
    expect(page.get_by_text("GL101")).to_be_in_viewport()
    assert requests == [(tmp_path / "report.html").as_uri()]
