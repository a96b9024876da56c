"""The playground and the answer page, in a real browser. JupyterLab listens on loopback only."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT
from selenium.common.exceptions import StaleElementReferenceException, WebDriverException
from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.support.wait import WebDriverWait

from knreader.api import ask

STORY = "The dog lay by the gate. A hen sat in the barn. A fox ran past the dog."
FACTS = ["hen, CapableOf, lay eggs", "A fox does not lay eggs."]


def chromium(driver):
    options = ChromeOptions()
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")  # without which it refuses to run as root, as in a container
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # so that it can't call home
    return Chrome(options, ChromeService(driver))


def firefox(driver):
    options = FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = os.environ.get("FIREFOX", "")
    options.set_preference("network.dns.disabled", True)
    return Firefox(options, FirefoxService(driver))


@pytest.fixture(scope="module")
def browser():
    chromedriver, geckodriver = shutil.which("chromedriver"), shutil.which("geckodriver")
    if not (chromedriver or geckodriver):
        pytest.skip("needs Chromium and chromedriver, or Firefox and geckodriver")
    with chromium(chromedriver) if chromedriver else firefox(geckodriver) as opened:
        opened.set_window_size(1280, 1400)
        yield opened


def until(browser, condition, ignored=StaleElementReferenceException):
    return WebDriverWait(browser, 120, ignored_exceptions=[ignored]).until(lambda _: condition())


def found(browser, selector):
    return browser.find_elements("css selector", selector)


@pytest.fixture
def lab(browser):
    "Opens a notebook of one cell in JupyterLab, in the dark theme."
    theme = Path("settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings")
    theme.parent.mkdir(parents=True)
    theme.write_text('{"theme": "JupyterLab Dark"}')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    folders = {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "spaces", "JUPYTER_DATA_DIR": "own"}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += [f"--IdentityProvider.token={token}", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen(command, env=os.environ | {name: os.path.abspath(to) for name, to in folders.items()})

    def open_notebook(cell):
        notebook = nbformat.read(ROOT / "nbs/playground.ipynb", 4)
        notebook.cells = [cell]
        nbformat.write(notebook, "saved.ipynb")
        address = f"http://127.0.0.1:{port}/lab/tree/saved.ipynb?token={token}"
        until(browser, lambda: browser.get(address) or True, WebDriverException)
        until(browser, lambda: found(browser, ".jp-CodeCell") and not found(browser, "#jupyterlab-splash"))
        until(browser, lambda: "Idle" in found(browser, "#jp-main-statusbar")[0].text)

    yield open_notebook
    browser.get("about:blank")
    server.kill()  # its kernel sees that it is gone, and stops too
    server.wait()


def run_cell(browser):
    cell = found(browser, ".jp-CodeCell .cm-content")[0]
    cell.click()
    cell.send_keys(Keys.SHIFT, Keys.ENTER)


def test_the_playground_follows_its_boxes(browser, lab):
    call = f"playground({STORY!r}, 'The ___ laid an egg.', 'dog, hen, fox', facts={FACTS[0]!r}, model='fact-reader')"
    lab(nbformat.v4.new_code_cell(f"from knreader.answers.playground import playground\n{call}"))
    run_cell(browser)

    def page_with(words):
        return until(browser, lambda: next((p.text for p in found(browser, ".widget-html") if words in p.text), None))

    def type_and_ask(box, text):
        area = found(browser, ".widget-textarea textarea")[box]
        area.send_keys(Keys.CONTROL, "a")
        area.send_keys(Keys.BACKSPACE, text)
        found(browser, "button.widget-button")[0].click()

    assert "\nhen (by fact-reader)" in page_with("How likely")
    type_and_ask(4, "A dog lays eggs.")
    page = page_with("New: A dog lays eggs.")
    assert "\ndog (by fact-reader)" in page and "was " in page and "Gone: hen - CapableOf - lay eggs" in page

    type_and_ask(0, STORY + " The horse ate some straw." * 150)  # slow to read, so the next two are typed meanwhile
    type_and_ask(1, "The ___ ran.")
    type_and_ask(1, "The ___ ate some straw.")
    page_with("The ___ ate some straw.")

    run_cell(browser)
    until(browser, lambda: "[2]" in found(browser, ".jp-CodeCell .jp-InputPrompt")[0].text)
    page_with("The ___ ate some straw.")
    assert found(browser, ".widget-textarea textarea")[4].get_property("value") == "A dog lays eggs."


def test_an_untrusted_answer_keeps_its_bars_and_the_themes_text(browser, lab):
    page = ask(STORY, "The ___ laid an egg.", "dog,hen,fox", model="fact-reader", kb=FACTS)._repr_html_()
    output = nbformat.v4.new_output("display_data", {"text/html": page})
    lab(nbformat.v4.new_code_cell("answer", outputs=[output]))
    [shaded, *_] = until(browser, lambda: found(browser, ".jp-RenderedHTML span[title]"))
    assert "(255, 255, 255" in shaded.value_of_css_property("color")
    assert shaded.value_of_css_property("background-color").startswith("rgba(222, 143, 5")
    longest, second, *_ = (bar.size for bar in found(browser, ".jp-RenderedHTML td div"))
    assert longest["height"] > 5 and longest["width"] > 2 * second["width"]


BROKEN_WORDS = """
const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[^\\s-]+/g)) {
    const range = new Range();
    range.setStart(texts.currentNode, word.index), range.setEnd(texts.currentNode, word.index + word[0].length);
    if (range.getClientRects().length > 1) broken.push(word[0]);
}
const hidden = [...document.querySelectorAll("html, p, div")].filter(
    one => one.scrollWidth > one.clientWidth + 1 || (one.tagName != "HTML" && one.scrollHeight > one.clientHeight + 1));
return [...broken, ...hidden.map(one => one.outerHTML.slice(0, 80))];
"""


def test_on_a_phone_the_page_breaks_no_word_and_hides_nothing(browser):
    ask(f"{STORY} " * 40, "The ___ laid an egg.", "dog,hen,fox", kb=FACTS, fact_strength=50).save("answer.html")
    Path("phone.html").write_text('<iframe src="answer.html" width="390" height="800"></iframe>')
    browser.get(Path("phone.html").absolute().as_uri())
    browser.switch_to.frame(0)
    assert "100.0%" in found(browser, "body")[0].text and browser.execute_script(BROKEN_WORDS) == []
