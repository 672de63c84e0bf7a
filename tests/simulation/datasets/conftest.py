import http.server
import threading

import pytest

from fedcore.simulation.datasets.standard import downloads
from simulation.datasets import recorded


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test may reach the published files, or the user's cache."""
    monkeypatch.setattr(downloads, "ADDRESS", "nowhere:")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def cache(tmp_path):
    """A folder as TFF leaves it."""
    folder = tmp_path / "cache"
    folder.mkdir()
    recorded.fill_cache(folder)
    return folder


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
        else:
            self.server.answer(self, content)

    def send(self, content, length):
        self.send_response(200)
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(offline, monkeypatch):
    """Publishes the files that TFF wrote, on loopback."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.files = {path.name: path.read_bytes() for path in recorded.PACKED.iterdir()}
        made.files |= {f"{name}.tar.bz2": recorded.archive_of(name) for name in recorded.COUNTS}
        made.asked = []
        made.answer = lambda handler, content: handler.send(content, len(content))
        monkeypatch.setattr(downloads, "ADDRESS", f"http://127.0.0.1:{made.server_port}")
        thread = threading.Thread(target=made.serve_forever, args=(0.01,))
        thread.start()
        yield made
        made.shutdown()
        thread.join()
