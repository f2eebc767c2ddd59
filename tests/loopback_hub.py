"""A Hub on loopback that serves data sets, and fails on request."""

import hashlib
import json
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

from helpers import contents


class Hub:
    def __init__(self):
        self.repositories, self.requests, self.faults = {}, [], []

    def publish(self, name, folder):
        self.repositories[name] = {str(path): data for path, data in contents(folder).items()}

    def fail(self, part, status, times=1):
        """Fail the next requests whose method and path hold `part`. A status of 0 drops the connection."""
        self.faults += [(part, status)] * times

    def fetched(self):
        """Each file as often as it was sent."""
        lines = (line for line in self.requests if line.startswith("GET") and "/resolve/" in line)
        return sorted(line.partition("/resolve/")[2].partition("/")[2] for line in lines if "README" not in line)

    def respond(self, request):
        path = unquote(urlparse(request.path).path)
        body = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        self.requests.append(line := f"{request.command} {path}")
        if fault := next((fault for fault in self.faults if fault[0] in line), None):
            self.faults.remove(fault)
            return fault[1], {}, b"{}"
        owner, name, *rest = path.partition("/datasets/")[2].split("/") if "/datasets/" in path else ("", "")
        if (files := self.repositories.get(f"{owner}/{name}")) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        action, _, *within = rest if rest else ("revision", "main")
        within = "/".join(within)
        missing = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        if action == "resolve":
            if within not in files:
                return missing
            return 200, {"ETag": f'"{hashlib.sha1(files[within]).hexdigest()}"', "X-Repo-Commit": commit}, files[within]
        entries = _entries(files)
        if action == "paths-info":
            answer = [entries[path] for path in parse_qs(body)["paths"] if path in entries]
        elif action == "tree":
            if within and within not in entries:
                return missing
            deep = "recursive=true" in request.path.lower()
            below = {
                path: path.removeprefix(f"{within}/") for path in entries if not within or path.startswith(f"{within}/")
            }
            answer = [entries[path] for path, rest in below.items() if deep or "/" not in rest]
        else:
            answer = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return 200, {}, json.dumps(answer).encode()


def _entries(files):
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents} - {"."}
    entries = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return entries
