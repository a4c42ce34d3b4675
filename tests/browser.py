"""The viewer's page in a headless Chromium, used as a person would use it."""

import io
import shutil
import time

import numpy as np
import pytest
from PIL import Image

PATIENCE = 120  # seconds, for a busy machine that draws WebGL in software
_SWITCHES = (
    "--headless=new",
    "--no-sandbox",  # which root must do without
    "--disable-dev-shm-usage",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_ALL_BUT_THE_CANVAS = "body :not(canvas) { visibility: hidden } canvas { visibility: visible }"


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


class Browser:
    def __init__(self, size):
        self._selenium = pytest.importorskip("selenium.webdriver")
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (browser and driver):
            pytest.skip("chromium and chromedriver are not both on PATH")
        options = self._selenium.ChromeOptions()
        options.binary_location = browser  # given both paths, selenium downloads nothing
        for switch in _SWITCHES:
            options.add_argument(switch)
        options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
        self.driver = self._selenium.Chrome(options, self._selenium.ChromeService(driver))
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def open(self, url):
        self.driver.get(f"{url}?fixedDpr=1")  # or viser shrinks the canvas of a slow browser
        eventually(lambda: self.field("Picture"))

    def leave(self):
        self.driver.get("about:blank")

    def find(self, path):
        return self.driver.find_elements("xpath", path)

    def _inputs(self, label):
        return self.find(
            f"//label[normalize-space()='{label}']/../../..//input[not(@type='hidden')]"
        )

    def field(self, label):
        """What the panel shows beside a label, or "" if it has none such."""
        return "".join(each.get_attribute("value") for each in self._inputs(label))

    def click(self, label):
        [control] = self._inputs(label) or self.find(f"//button[normalize-space()='{label}']")
        control.click()

    def choose(self, label, option):
        self.click(label)
        path = f"//*[@role='option'][normalize-space()='{option}']"
        eventually(lambda: [each for each in self.find(path) if each.is_displayed()])[0].click()

    def drag(self, start, offset):
        actions = self._selenium.ActionChains(self.driver, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(*start)
        actions.click_and_hold()
        for _ in range(2):
            actions.move_by_offset(offset[0] // 2, offset[1] // 2)
        actions.release().perform()

    def picture(self):
        """[H, W, 3] from 0 to 1: a screenshot, with the panel out of the way."""
        style = self.driver.execute_script(
            "const style = document.createElement('style');"
            "style.textContent = arguments[0];"
            "return document.head.appendChild(style);",
            _ALL_BUT_THE_CANVAS,
        )
        shot = self.driver.get_screenshot_as_png()
        self.driver.execute_script("arguments[0].remove()", style)
        return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")) / 255
