"""A Hub on loopback that serves data sets, takes and serves models, and fails on request."""

import base64
import hashlib
import json
import re
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

from helpers import contents


class Hub:
    def __init__(self):
        self.repositories, self.requests, self.faults = {}, [], []
        self.private, self.large_files = set(), {}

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
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.requests.append(line := f"{request.command} {path}")
        if fault := next((fault for fault in self.faults if fault[0] in line), None):
            self.faults.remove(fault)
            return fault[1], {}, b"{}"
        if answer := self._take(path, body, request):
            return 200, {}, json.dumps(answer).encode()
        owner, name, *rest = [*re.sub("^(/api)?(/datasets|/models)?/", "", path).split("/"), ""][: path.count("/") + 1]
        rest = list(filter(None, rest))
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
            answer = [entries[path] for path in parse_qs(body.decode())["paths"] if path in entries]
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
            answer["private"] = answer["id"] in self.private
        return 200, {}, json.dumps(answer).encode()

    def _take(self, path, body, request):
        """The answer to a step of an upload, or None for any other request. Weights go through Git LFS."""
        here = f"http://{request.headers['Host']}"
        if path == "/api/repos/create":
            asked = json.loads(body)
            if (name := f"{asked['organization']}/{asked['name']}") not in self.repositories:
                self.repositories[name] = {".gitattributes": b""}
                self.private |= {name} if asked.get("private") or asked.get("visibility") == "private" else set()
            return {"url": f"{here}/{name}"}
        if path == "/api/validate-yaml":
            return {"warnings": []}
        if "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {own: "lfs" if own.endswith((".safetensors", ".onnx")) else "regular" for own in paths}
            return {"files": [{"path": own, "uploadMode": mode, "shouldIgnore": False} for own, mode in modes.items()]}
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{here}/large"}}}
            return {"objects": [own | upload for own in json.loads(body)["objects"]]}
        if path == "/large":
            self.large_files[hashlib.sha256(body).hexdigest()] = body
            return {"ok": True}
        if not (match := re.fullmatch("/api/models/(.+)/commit/main", path)):
            return None
        files = self.repositories[match[1]]
        for kind, value in (json.loads(line).values() for line in body.splitlines()):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                is_large = kind == "lfsFile"
                files[value["path"]] = (
                    self.large_files[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        return {"commitUrl": f"{here}/{match[1]}/commit/{'0' * 40}", "commitOid": "0" * 40}


def _entries(files):
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents} - {"."}
    entries = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return entries
