"""The README and docs/: their examples run, their links resolve, and their lists are whole."""

import functools
import importlib
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, models

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
CHECKPOINTS = models.MINILM, "cross-encoder/ms-marco-MiniLM-L6-v2"
# The command, whether or not its script is on the path.
COMMAND = """jax-fused-bert() {
  "$PYTHON" -c 'import sys, jax_fused_bert.cli as cli; sys.exit(cli.main())' "$@"
}"""


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language, containing=""):
    """A page's code, after blank lines that give it the page's line numbers."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in BLOCK.finditer(text)
        if block[1] == language and containing in block[2]
    ]


def each_page(condition=bool):
    return harness.cases("page", {page.name: page for page in PAGES if condition(page)})


def link_checkpoints(code):
    """Where a folder of models stands in for the Hub, gives each model's name to its copy."""
    for name in CHECKPOINTS:
        if name in code and isinstance(source := models.real_checkpoint(name), Path):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).symlink_to(source)


def can_run(code):
    """Whether this install has what the page says that an example needs."""
    if "import nnx" in code:
        try:
            importlib.import_module("flax.nnx")
        except ImportError:
            return False
    return fb.list_kernels() or "force_kernel" not in code


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    if folder := os.environ.get(models.LOCAL_MODELS):
        monkeypatch.setenv(models.LOCAL_MODELS, os.path.abspath(folder))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@each_page()
def test_every_block_is_a_diagram_or_has_a_language_that_is_tested(page):
    assert {language for language, _ in BLOCK.findall(read(page))} <= {"python", "sh", "mermaid"}


@pytest.mark.any_device
@each_page(lambda page: blocks(page, "python"))
def test_the_python_examples_run(page, empty_folder):
    examples, names = blocks(page, "python"), {}
    if jax.default_backend() == "gpu" and not harness.kernel_names("gemm", harness.BF16):
        pytest.skip("the examples use bfloat16, for which this GPU has no kernels")
    link_checkpoints("".join(examples))
    for code in examples:
        if can_run(code):
            exec(compile(code, page, "exec"), names)


@each_page(lambda page: blocks(page, "sh", "jax-fused-bert "))
def test_the_commands_run(page, empty_folder):
    script = "".join(blocks(page, "sh", "jax-fused-bert "))
    link_checkpoints(script)
    bash = ["bash", "-e", "-o", "pipefail", "-c", f"{COMMAND}\n{script}"]
    subprocess.run(bash, env=os.environ | {"PYTHON": sys.executable}, check=True)
    for output in re.findall(r"-o (\S+)", script):
        rows = np.load(output)
        assert len(rows) and np.isfinite(rows).all()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    titles = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def links(page):
    """The file and anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)(.*?)\)", BLOCK.sub("", read(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


@each_page()
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= listed


def api():
    """Each name in the API page's first column, and the signature that follows it, if any."""
    return dict(re.findall(r"^\| `([\w.]+)(.*?)` \|", read(ROOT / "docs/api.md"), re.MULTILINE))


def test_the_api_page_has_every_public_name_and_no_other():
    methods = [
        f"{kind.__name__}.{name}"
        for kind in (fb.Bert, fb.TextEncoder)
        for name, _ in inspect.getmembers(kind, inspect.isroutine)
        if name == "__call__" or not name.startswith("_")
    ]
    assert sorted(api()) == sorted([*fb.__all__, *methods])


def test_the_api_page_has_the_real_signatures():
    for name, written in api().items():
        if written:
            real = inspect.signature(functools.reduce(getattr, name.split("."), fb))
            bare = [x.replace(annotation=x.empty) for x in real.parameters.values()]
            text = str(inspect.Signature([x for x in bare if x.name != "self"]))
            text = re.sub(r"<class 'jax.numpy.float32'>|dtype\('float32'\)", "float32", text)
            assert written == text.replace("'", '"'), name


@harness.needs_extension
def test_the_page_of_gpus_is_current():
    script, kernels = runpy.run_path(ROOT / "docs/write_gpus.py"), fb.list_kernels()
    text, advice = read(script["PAGE"]), "Run python docs/write_gpus.py."
    # A build for older GPUs alone has only some of the rows.
    for kernel in kernels:
        assert script["kernel_line"](kernel) in text, advice
    if script["is_complete"](kernels):
        assert text == script["page"](kernels), advice


@pytest.fixture(scope="module")
def figures():
    return runpy.run_path(ROOT / "docs/write_figures.py")


def test_the_tables_of_figures_name_cases_of_the_benchmarks(figures):
    command = [sys.executable, "-m", "benchmarks", "--list", "--cases", "*"]
    known = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    for page in figures["PAGES"]:
        shown = figures["cases"](read(page))
        assert shown and set(shown) <= set(known)


def test_a_run_replaces_the_whole_rows_of_its_cases(figures):
    start = (
        "<!-- ms | ours | xla (xla/ours) | torch -->\n\n| Case | A | B | C |\n|---|---|---|---|\n"
    )
    page = start + "| `a` | 1 | 2 | 3 |\n| Two <!-- b --> | 1 | 2 | 3 |\n| `c` | 1 | 2 | 3 |\n\nEnd"
    measured = {
        "a": {"ours": {"us": 290.64}, "xla": {"us": 1_234_567}},
        "b": {"ours": {"us": 9_999}, "torch": {"us": 12_340}},
    }
    assert figures["filled"](page, measured) == start + (
        "| `a` | 0.291 | 1,230 (4247.75) |  |\n"
        "| Two <!-- b --> | 10.0 |  | 12.3 |\n"
        "| `c` | 1 | 2 | 3 |\n\nEnd"
    )
    with pytest.raises(ValueError, match="c failed for xla"):
        figures["filled"](page, {"c": {"ours": {"us": 1}, "xla": {"error": "Out of memory"}}})
