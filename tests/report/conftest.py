import os
import shutil
import time

import pytest

BROWSER = pytest.StashKey()
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900"
)


def start_chromium(profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to start as root
    for flag in [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(chromedriver))


@pytest.fixture(scope="session")
def chromium(request, tmp_path_factory):
    """One browser for the session, however many folders of tests import this fixture."""
    stash = request.config.stash
    if BROWSER not in stash:
        stash[BROWSER] = start_chromium(tmp_path_factory.mktemp("profile"))
        request.config.add_cleanup(stash[BROWSER].quit)
    return stash[BROWSER]


@pytest.fixture
def browse(chromium):
    """Opens a page. Any script error, or anything that the page's security policy blocked, fails the test."""

    def open_page(path, width=1280):
        metrics = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
        chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        chromium.get(path.as_uri())
        return chromium

    yield open_page
    chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
    chromium.execute_script("if (location.protocol === 'file:') localStorage.clear()")
    assert [entry["message"] for entry in chromium.get_log("browser") if entry["level"] == "SEVERE"] == []


def texts(page, selector):
    """What the reader sees of each element, so nothing of a hidden one."""
    script = """return [...document.querySelectorAll(arguments[0])]
        .map(node => node.checkVisibility() ? node.innerText.trim() : "")"""
    return page.execute_script(script, selector)


def boxes(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.getBoundingClientRect().toJSON())"
    return page.execute_script(script, selector)


def click(page, selector):
    """With the pointer, so that a control under another fails."""
    control = page.find_element("css selector", selector)
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", control)
    control.click()


def press(page, keys):
    from selenium.webdriver import ActionChains

    ActionChains(page).send_keys(keys).perform()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def download(page, button, file):
    """Presses the button, and waits until the browser has saved ``file``."""
    page.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(file.parent)})
    click(page, button)
    wait_for(lambda: file.exists() and file.stat().st_size)
    return file
