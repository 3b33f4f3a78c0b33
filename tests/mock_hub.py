"""As much of the Hugging Face Hub as huggingface_hub needs to list and download, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)")
_TREE = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # The commit and its files, by repository and by branch or commit.
        self.requests = []
        self.downloads = []  # The names of the files whose content was sent.
        self.claimed_sizes = {}  # By a file's name: what a listing says in place of its size.
        self.is_silent = False  # It accepts requests, and never answers them.
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, folder, changes=()):
        """Commit a folder's files to `main`, with some changed. Returns the commit."""
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        files |= dict(changes)
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[repository, "main"] = self.revisions[repository, commit] = commit, files
        return commit

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        match = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
        hub.requests += [path] if match else []
        if match and hub.is_silent:
            hub.closing.wait()
            return
        if tree := _TREE.fullmatch(path):  # `snapshot_download` asks for this too.
            files = hub.revisions[tree[1], tree[2]][1]
            listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            self._answer(200, json.dumps(listed).encode(), {})
            return
        if not match or (match[1], match[2]) not in hub.revisions:
            self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            return
        commit, files = hub.revisions[match[1], match[2]]
        if match.re is _LISTING:
            siblings = [{"rfilename": name} for name in files]
            for file in siblings if "blobs=true" in self.path.lower() else ():
                content = files[name := file["rfilename"]]
                file["size"] = hub.claimed_sizes.get(name, len(content))
                file["blobId"] = hashlib.sha256(content).hexdigest()
            listed = {"id": match[1], "sha": commit, "siblings": siblings}
            self._answer(200, json.dumps(listed).encode(), {})
        else:
            hub.downloads += [match[3]] if self.command == "GET" else []
            etag = hashlib.sha256(files[match[3]]).hexdigest()
            self._answer(200, files[match[3]], {"ETag": f'"{etag}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
