"""Sends one message through Apprise, in a process that outlives a killed driver and can itself be killed.

It is run as a script, and imports nothing of this project. Its input's first line has the URLs and the
message for a driver that dies. The second has the real message. It prints how each URL has taken it.
"""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

MAX_SECONDS = 10


def _send(index: int, url: str, message: dict[str, str]) -> None:
    from apprise import Apprise, NotifyFormat

    # Apprise escapes declared text for a service that takes Markdown or HTML.
    result = Apprise(url).notify(message["body"], message["title"], message["kind"], NotifyFormat.TEXT)
    os.write(1, f"{json.dumps([index, bool(result)])}\n".encode())


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # `ray job stop` signals every child.
        signal.signal(number, signal.SIG_IGN)
    urls, message = json.loads(sys.stdin.readline())

    import apprise

    apprise.Apprise(urls)  # It loads the services now, because a stop leaves little time.
    if line := sys.stdin.readline():
        message = json.loads(line)
    signal.alarm(MAX_SECONDS + 1)  # A dead driver cannot end this process.
    with ThreadPoolExecutor(len(urls)) as pool:
        for index, url in enumerate(urls):
            pool.submit(_send, index, url, message)


if __name__ == "__main__":
    main()
