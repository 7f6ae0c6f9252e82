"""The report in a terminal, as HTML and in a real browser, for a model whose names try to be code."""

import ast
import copy
import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from typing import NamedTuple

import pytest
import torch
from cases import Program, mlp
from ranks import on_ranks
from reference import assert_same_step
from torch import nn

import shardwright as sw
from shardwright.dialects.sw import parse_module, print_module
from shardwright.sharding.costs import format_bytes

NAMES = [
    "</pre><script>hacked=1</script><img src=x onerror='hacked=1'>",
    "a\"b'\\\nraise SystemExit\r#\x1b[2J\0",
    "层 naïve \u2028\U0001f600 $title {x} %0",
]
DATA, TENSOR = '<b>"dp"\n', "t'p é"
PLAN = [sw.FSDP(DATA), sw.TensorParallel(TENSOR)]

# Does what a reader would, and leaves what it saw in the page.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const point = (node, type, clientX) => node.dispatchEvent(new PointerEvent(type, {clientX, bubbles: true}));
const seen = {cells: texts("td"), figures: texts("strong"), lanes: texts(".work .name"), tabs: {}};
for (const tab of all("[role=tab]")) {
  tab.click();
  const shown = [...tab.closest(".pane").querySelectorAll("pre")].filter((panel) => panel.offsetHeight);
  seen.tabs[tab.textContent] = shown.map((panel) => panel.textContent);
}
const plot = all("#memory svg")[0], box = plot.getBoundingClientRect();
const width = () => all("#timeline svg")[0].viewBox.baseVal.width;
seen.height = all("#memory .activations")[0].getBoundingClientRect().height / box.height;
seen.bars = all("#timeline rect.all_gather, #timeline rect.all_reduce, #timeline rect.reduce_scatter").length;
point(all("rect.all_reduce")[0], "pointermove", 0);
seen.tip = texts("#tip:not([hidden])");
seen.widths = [width()];
point(plot, "pointerdown", box.left + box.width / 4);
point(plot, "pointerup", box.left + box.width / 2);
seen.widths.push(width());
seen.ticks = texts("#ticks span");
all("#reset")[0].click();
seen.widths.push(width());
seen.trouble = [window.hacked, document.body.scrollWidth > innerWidth, all("[src], [href]").length];
document.body.textContent = JSON.stringify(seen);
</script>"""


def hostile():
    def forward(self, x):
        for name in NAMES:
            x = self.parts[name](x).tanh() * 2
        return x

    return Program(forward, parts=nn.ModuleDict({name: mlp() for name in NAMES}))


@pytest.fixture(scope="module")
def report():
    return sw.explain(
        hostile(), {DATA: 2, TENSOR: 2}, PLAN, example_inputs=torch.ones(4, 8), kernels="triton"
    )


def test_names_stay_text_in_the_ir_and_the_code(report):
    for stage in ("import", "final"):
        module = parse_module(report.ir(stage))
        module.verify()
        assert print_module(module) == report.ir(stage)
        assert {a.name for a in module.body.block.first_op.info.arguments} >= set(report.layouts)
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(report.source)))


def run_hostile(mesh, path):
    module = hostile()
    eager = copy.deepcopy(module)
    assert_same_step(sw.compile(module, mesh, path, batch="global"), eager, torch.randn(4, 8))


def test_they_survive_a_plan_file_and_run(report, tmp_path):
    report.save_plan(tmp_path / "plan.json")
    on_ranks({DATA: 2, TENSOR: 2}, run_hostile, tmp_path / "plan.json")


def test_they_cannot_move_the_terminals_cursor(report):
    assert all(line.isprintable() for line in str(report).split("\n"))


def test_the_summary_folds_layers_and_gives_each_collective_its_line():
    module = nn.Sequential(*(mlp(64, 256, 64) for _ in range(3)))
    model = Program(lambda self, x: self.stack(x).sum(), stack=module)
    text = str(sw.explain(model, {"tp": 2}, sw.TensorParallel("tp"), example_inputs=torch.ones(16, 64)))
    assert re.search(r"stack\.\{0\.\.2\}\.0\.weight +f32\[256@tp, 64\]\n", text)
    assert re.search(
        r"forward +2 +all_reduce +tp +4\.0 KiB +test_report\.py:\d+ +stack\.\{1\.\.2\}\.0\n", text
    )
    assert re.search(r"parameters +192\.0 KiB", text) and re.search(r"optimizer state +384\.0 KiB", text)


class Element(NamedTuple):
    tag: str
    attributes: dict[str, str | None]
    texts: list[str]


class Page(HTMLParser):
    """The elements of a saved report, each with the text between its start tag and the next tag."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.open_texts = [], []
        self.feed(path.read_bytes().decode())
        self.close()

    def handle_starttag(self, tag, attrs):
        self.open_texts = []
        self.elements.append(Element(tag, dict(attrs), self.open_texts))

    def handle_endtag(self, tag):
        self.open_texts = []

    def handle_data(self, data):
        self.open_texts.append(data)

    def texts(self, tag):
        return ["".join(element.texts) for element in self.elements if element.tag == tag]


@pytest.fixture
def page(report, tmp_path):
    report.save_html(path := tmp_path / "report.html")
    return Page(path)


def test_names_stay_text_in_the_page(report, page):
    assert {f"parts.{NAMES[0]}.0.weight", f"parts.{NAMES[2]}.2.weight"} <= set(page.texts("td"))
    assert {DATA, TENSOR} <= set(page.texts("div"))
    assert {report.source, *map(report.ir, report.stages)} <= set(page.texts("pre"))
    (script,) = page.texts("script")
    assert "hacked" not in script and page.texts("img") == page.texts("b") == []
    assert [name for element in page.elements for name in element.attributes if name.startswith("on")] == []


def test_the_page_loads_nothing(page):
    addresses = {"src", "srcset", "href", "xlink:href", "data", "action", "poster", "background"}
    assert [element for element in page.elements if addresses & set(element.attributes)] == []
    styles = page.texts("style") + [element.attributes.get("style", "") for element in page.elements]
    assert [style for style in styles if re.search(r"url\(|@import", style)] == []
    (policy,) = (element.attributes for element in page.elements if "http-equiv" in element.attributes)
    assert policy == {
        "http-equiv": "Content-Security-Policy",
        "content": "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'",
    }


@pytest.mark.browser
def test_the_page_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "this test needs Chromium on the PATH"
    report.save_html(path := tmp_path / "report.html")
    path.write_bytes(path.read_bytes().replace(b"</body>", READER.encode() + b"</body>"))
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--window-size=1200,900", f"--user-data-dir={tmp_path}", *offline]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        # Chromium refuses to start as root with its sandbox on.
        options.append("--no-sandbox")
    page = subprocess.run([browser, *options, "--dump-dom", path.as_uri()], capture_output=True, timeout=120)
    assert page.returncode == 0, page.stderr.decode()
    seen = json.loads(html.unescape(re.search(r"(?s)<body>(.*?)\s*</body>", page.stdout.decode())[1]))
    assert seen["trouble"] == [None, False, 0]
    assert {f"parts.{NAMES[0]}.0.weight", f"parts.{NAMES[2]}.2.weight"} <= set(seen["cells"])
    assert seen["figures"][1] == format_bytes(report.peak_bytes)
    assert seen["lanes"] == ["compute", DATA, TENSOR] and seen["bars"] == len(report.collectives)
    assert 0.3 < seen["height"] < 1 and "all_reduce" in seen["tip"][0] and len(seen["ticks"]) > 2
    assert seen["widths"] == pytest.approx([1000, 250, 1000], abs=2)
    assert seen["tabs"].pop("Python") == [report.source] and "@triton.jit" in seen["tabs"].pop("Triton")[0]
    assert seen["tabs"] == {stage: [report.ir(stage)] for stage in report.stages}
