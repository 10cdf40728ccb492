"""Works FOLDER/page.html in a real browser, with keys and clicks, and prints what it saw as JSON.

usage: drive_page.py SCENARIO FOLDER

The browser is Chromium, or with GUESTFLOW_BROWSER=firefox that one. Its driver must be on the PATH.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

# It runs before the page's own script.
OBSERVER = """<script>
window.errors = [];
addEventListener('error', (event) => errors.push(event.message));
(function watch() {
  if (document.querySelector('#records .list .line')) window.readAtFirstPaint = model.records.length;
  else requestAnimationFrame(watch);
})();
</script>"""
CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage"""


def program(*names: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    return found or sys.exit(f"{names[0]} is not on the PATH")


def start_browser() -> WebDriver:
    if os.environ.get("GUESTFLOW_BROWSER") == "firefox":
        firefox = webdriver.FirefoxOptions()
        firefox.add_argument("--headless")
        return webdriver.Firefox(firefox, webdriver.FirefoxService(program("geckodriver")))
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser")
    # Chromium does not start as root with its sandbox.
    for flag in CHROMIUM_FLAGS.split() + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


class Page:
    def __init__(self, browser: WebDriver) -> None:
        self.browser = browser

    def run(self, script: str, *arguments: Any) -> Any:
        """Runs `script` as a script of the page, since Firefox hides the page's own names from a driver."""
        inject = """const script = document.createElement('script');
          script.text = `window.outcome = JSON.stringify([(function () { ${arguments[0]} })(...${arguments[1]})])`;
          window.outcome = null;
          document.head.appendChild(script).remove();
          return window.outcome ?? window.errors.at(-1);"""
        outcome = self.browser.execute_script(inject, script, json.dumps(arguments))
        assert outcome.startswith("["), outcome
        return json.loads(outcome)[0]

    def settle(self) -> None:
        """Waits until all is loaded, what was typed has been applied, and that has been drawn."""
        is_current = "return model.isLoaded && Object.entries(boxes).every(([key, box]) => box.value === page.state[key])"
        WebDriverWait(self.browser, 120, 0.05).until(lambda _: self.run(is_current))
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        errors = self.run("return errors")
        assert not errors, errors

    def one(self, selector: str) -> WebElement:
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def click(self, selector: str) -> None:
        self.one(selector).click()
        self.settle()

    def open(self, view: str) -> None:
        self.click(f"[aria-controls={view}]")

    def type(self, selector: str, text: str) -> None:
        self.one(selector).send_keys(Keys.CONTROL + "a")
        self.one(selector).send_keys(Keys.DELETE + text + Keys.ENTER)
        self.settle()

    def then(self, action: Callable[[], None]) -> dict[str, Any]:
        action()
        self.settle()
        return {
            "view": self.one("[aria-selected=true]").text,
            "filter": self.one("#filter").get_property("value"),
            "count": self.one("#count").text,
            "row": self.seq(".chosen"),
            "detail": self.detail(),
        }

    def seq(self, line: str) -> int:
        return int(self.one(f"#records .list .line{line} span").text)

    def detail(self) -> int:
        return int(self.one("#detail .hint").text.split()[1].rstrip(","))

    def cut(self) -> str | None:
        return self.one("#timeline canvas").get_dom_attribute("aria-description")


def language(page: Page, filters: list[str]) -> Any:
    each = """return arguments[0].map((text) => {
      page.state.filter = boxes.filter.value = text;
      page.applyFilter();
      return page.mistake || page.matching.map((record) => record.seq);
    })"""
    return page.run(each, filters)


def table(page: Page, _: None) -> Any:
    browser = page.browser
    seen: dict[str, Any] = {"filtered": page.then(lambda: page.type("#filter", "size < 0x100"))}
    seen["chosen"] = page.then(page.one("#records .list .line:nth-child(3)").click)
    page.open("calls")
    link = browser.current_url
    seen["back_from_calls"] = page.then(browser.back)
    seen["reloaded"] = page.then(browser.refresh)
    seen["back_to_start"] = page.then(browser.back)
    seen["forward_again"] = page.then(browser.forward)
    seen["stepped"] = page.then(lambda: page.one("#records .list").send_keys(Keys.DOWN))

    browser.get("about:blank")
    browser.get(link)
    page.settle()
    seen["linked"] = [page.one("[aria-selected=true]").text, page.one("#filter").get_property("value"), page.detail()]
    page.open("records")
    page.type("#filter", "sise < 1")
    seen["mistake"] = page.one("#mistake").text
    page.type("#filter", "")
    page.type("#find", "NOT MAPPED")
    seen["found"] = page.one("#count").text
    page.type("#find", "")

    seen["sorted"] = []
    for column in ["net", "seq"]:
        page.click(f".heading [value={column}]")
        page.click(f".heading [value={column}]")
        seen["sorted"].append(page.seq(":first-child"))
    page.click(".heading [value=seq]")

    start, end = page.one("#records .list .line span"), page.one("#records .list .line:nth-child(2) span:last-child")
    drag = ActionChains(browser).move_to_element_with_offset(start, 1 - start.size["width"] // 2, 0).click_and_hold()
    drag.move_to_element(end).release().perform()
    page.run("addEventListener('copy', (event) => (window.copied = event.clipboardData.getData('text/plain')))")
    ActionChains(browser).key_down(Keys.CONTROL).send_keys("c").key_up(Keys.CONTROL).perform()
    return seen | {"copied": page.run("return window.copied")}


def views(page: Page, condition: str) -> Any:
    seen: dict[str, Any] = {"notices": page.one("#notices").text, "cut": page.cut(), "foreign": 0}
    for view in ["summary", "graphs", "flames", "values", "calls"]:
        page.open(view)
        roots = "const roots = [find(`#${arguments[0]}`), find('.picture')?.shadowRoot].filter(Boolean);"
        seen[view] = page.run(roots + "return roots.map((root) => root.textContent).join('')", view)
        seen["foreign"] += page.run(roots + "return roots.filter((root) => root.querySelector('img, [onerror]')).length", view)
    seen["call_lines"] = round(page.one("#calls .list > div").size["height"] / 22)
    seen["tracks"] = page.run("return page.timeline.rows.map((row) => row.title).filter(Boolean)")

    canvas, chosen, shown = page.one("#timeline canvas"), page.detail(), "return page.timeline.to - page.timeline.from"
    whole = page.run(shown)
    ActionChains(page.browser).scroll_from_origin(ScrollOrigin.from_element(canvas), 0, -300).perform()
    page.settle()
    seen["zoomed_in"] = page.run(shown) < whole
    for x in range(-500, 500, 20):
        if page.detail() == chosen:
            ActionChains(page.browser, 0).move_to_element_with_offset(canvas, x, 36 - canvas.size["height"] // 2).click().perform()
    seen["chosen_in_timeline"] = page.detail() != chosen

    page.open("flames")
    Select(page.one("#flames select")).select_by_visible_text("Width: net time in traced calls")
    # The picture rounds its totals.
    total = "return layOutFlame(model.flames[page.state.item], !page.filter.isEmpty)[0][2]"
    seen["flame_totals"] = []
    for text in ["", condition]:
        page.type("#filter", text)
        seen["flame_totals"].append(page.run(total))
        assert page.run("return duration(arguments[0])", page.run(total)) in page.one("#flames .hint").text
    page.open("records")
    page.type("#filter", 'phase == "before"')
    seen["foreign"] += len(page.all("img, [onerror]")) + (page.browser.title == "owned")
    return seen | {"detail": page.one("#detail").text}


def notices(page: Page, _: None) -> Any:
    for view in ["summary", "graphs", "flames", "values", "calls", "records"]:
        page.open(view)
    return page.one("#notices").text


def details(page: Page, _: None) -> Any:
    page.click("#detail summary")
    row = page.one("#records .list .line").get_property("innerText")
    seen: dict[str, Any] = {"row": row, "detail": page.one("#detail").text, "cut": page.cut()}
    page.open("values")
    chart = page.one("#values canvas")
    ActionChains(page.browser).move_to_element_with_offset(chart, 0, 20 - chart.size["height"] // 2).click().perform()
    seen["chart"] = [Select(page.one("#values select")).first_selected_option.text, chart.get_dom_attribute("aria-label"), page.detail()]

    page.open("graphs")
    blocks = "const picture = find('.picture'), blocks = [...picture.shadowRoot.querySelectorAll('.block')];"
    is_in_sight = """const hot = blocks.find((block) => block.textContent.includes('9000 hits')).getBoundingClientRect();
      return hot.top >= picture.getBoundingClientRect().top && hot.bottom <= innerHeight"""
    in_sight = [page.run(blocks + is_in_sight)]
    for number in [2, 1]:
        page.click(f".hottest button:nth-of-type({number})")
        in_sight.append(page.run(blocks + is_in_sight))
    drawn = page.run(blocks + "return blocks.length")
    return seen | {"graph": {"drawn": drawn, "hottest": page.one(".hottest button").text, "in_sight": in_sight}}


def million(page: Page, _: None) -> Any:
    seen: dict[str, Any] = {"notices": page.one("#notices").text, "cut": page.cut(), "nodes": len(page.all("*"))}
    seen["read_at_first_paint"] = page.run("return readAtFirstPaint")
    page.run("find('#records .list').scrollTop = 1e9")
    page.settle()
    seen["last_seq"] = page.seq(":last-child")
    page.click(".heading [value=values]")
    page.click(".heading [value=values]")
    seen["greatest"] = page.seq(":first-child")
    page.type("#filter", "n == 7")
    return seen | {"count": page.one("#count").text}


def main() -> None:
    scenario = {it.__name__: it for it in [language, table, views, notices, details, million]}[sys.argv[1]]
    path = Path(sys.argv[2]) / "page.html"
    path.write_bytes(path.read_bytes().replace(b"</head>", OBSERVER.encode() + b"</head>", 1))
    with start_browser() as browser:
        browser.set_window_size(1400, 1000)
        browser.set_script_timeout(300)
        browser.get(path.as_uri())
        page = Page(browser)
        page.settle()
        json.dump(scenario(page, json.loads(path.with_name("input.json").read_text())), sys.stdout)
        page.settle()


if __name__ == "__main__":
    main()
