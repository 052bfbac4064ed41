"""A headless Chromium, driven through its debugging pipe. It opens files and nothing else."""

import base64
import fcntl
import json
import os
import select
import shutil
import subprocess

import pytest

OFFLINE = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PATIENCE_SECONDS = 120


class Browser:
    def __init__(self, profile):
        program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
        if program is None:
            pytest.fail("chromium is not on PATH. On Debian: sudo apt install chromium.")
        command = [program, *OFFLINE, "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)  # it does not start as root otherwise
        (reads, self._to), (self._from, writes) = os.pipe(), os.pipe()
        theirs = [fcntl.fcntl(x, fcntl.F_DUPFD_CLOEXEC, 5) for x in (reads, writes)]
        # It takes commands on descriptor 3, and answers on 4.
        launch = 'exec "$@" 3<&{} 4>&{}'.format(*theirs)
        self._process = subprocess.Popen(
            ["bash", "-c", launch, "bash", *command], pass_fds=theirs, stderr=subprocess.DEVNULL
        )
        for descriptor in reads, writes, *theirs:
            os.close(descriptor)
        self._unread, self._calls, self._session, self.events = b"", 0, {}, []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in "Page", "Runtime", "Network", "Log":
            self.call(f"{domain}.enable")

    def close(self):
        os.close(self._to)  # which tells it to quit
        try:
            self._process.wait(PATIENCE_SECONDS)
        finally:
            self._process.kill()
            os.close(self._from)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._from], [], [], PATIENCE_SECONDS)[0], "chromium is silent"
            data = os.read(self._from, 1 << 20)
            assert data, "chromium has quit"
            self._unread += data
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        os.write(self._to, json.dumps(request).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def open(self, path, width=1280, height=900, scheme="light", scripts=True):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[colours])
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="x.innerText"):
        """The expression's value for each element `x` that is displayed."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.filter(x => x.checkVisibility()).map(x => {expression})")

    def click(self, selector, number=0):
        """With the mouse, so that an element that is covered is missed."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        box = self.value(
            f"(x => (x.scrollIntoView({{block: 'center'}}), x.getBoundingClientRect().toJSON()))"
            f"({found}.filter(x => x.checkVisibility())[{number}])"
        )
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def type(self, selector, text):
        self.click(selector)
        self.value("document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
