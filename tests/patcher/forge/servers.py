"""Forges on loopback: a real Gitea, and mocks of GitHub and GitLab that serve real git repositories."""

import base64
import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import httpx

GITEA_SETTINGS = """
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[api]
MAX_RESPONSE_ITEMS = 2
[cron]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = Error
"""


@contextmanager
def real_gitea():
    """Yields its address, and a token for each of two accounts."""
    with tempfile.TemporaryDirectory(prefix="gitea-") as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        # Gitea refuses to run as root, and another user may not be able to reach the checkout.
        program = shutil.copy(shutil.which("gitea"), folder)
        Path(folder, "app.ini").write_text(GITEA_SETTINGS.format(port=port))
        user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        for path in (folder, f"{folder}/app.ini"):
            os.chown(path, user.pw_uid, user.pw_gid)
        env = {"PATH": os.environ["PATH"], "HOME": folder, "USER": user.pw_name}
        options = {"cwd": folder, "env": env, "user": user.pw_uid, "text": True}
        command = [program, "--work-path", folder, "--config", f"{folder}/app.ini"]
        subprocess.run([*command, "migrate"], check=True, capture_output=True, **options)
        tokens = {}
        for name in ("owner", "forker"):
            account = ["--username", name, "--email", f"{name}@example.org", "--password", "not-a-secret"]
            create = [*command, "admin", "user", "create", *account, "--must-change-password=false", "--access-token"]
            tokens[name] = re.search(r"\b[0-9a-f]{40}\b", subprocess.check_output(create, **options))[0]
        server = subprocess.Popen([*command, "web"], stdout=subprocess.DEVNULL, start_new_session=True, **options)
        try:
            url = f"http://127.0.0.1:{port}"
            while not _answers(f"{url}/api/healthz"):
                assert server.poll() is None
                time.sleep(0.1)
            yield url, tokens
        finally:
            os.killpg(server.pid, 9)
            server.wait()


def _answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


class Mock(ThreadingHTTPServer):
    """Holds owner/kernels and its fork forker/kernels. `script` is what it answers before it behaves."""

    token = "mock-token-0123456789abcdef"
    repositories = ("owner/kernels", "forker/kernels")
    sub_path = ""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.items, self.log, self.script = [], [], []
        for name in self.repositories:
            subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", folder / f"{name}.git"], check=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def has_branch(self, repository, branch):
        return (self.folder / f"{self.repositories[repository - 1]}.git/refs/heads/{branch}").exists()

    def page(self, path, query, items, default):
        size, number = min(int(query.get("per_page", default)), 100), int(query.get("page", 1))
        link = f'<{self.url}{path}?{urlencode(query | {"page": number + 1})}>; rel="next"'
        headers = {"Link": link} if number * size < len(items) else {}
        return 200, items[::-1][(number - 1) * size : number * size], headers


class GitHub(Mock):
    kind = "github"
    may_grant_edits = True

    def add(self, branch, body, repository=1, base="main", title="A change", **fields):
        number, owner = len(self.items) + 1, self.repositories[repository - 1].partition("/")[0]
        head = {"ref": branch, "label": f"{owner}:{branch}", "repo": {"id": repository}}
        item = {"number": number, "html_url": f"{self.url}/pull/{number}", "state": "open", "merged_at": None}
        item |= {"head": head, "base": {"ref": base}, "title": title, "body": body, "labels": []}
        self.items.append(item | {"created_at": "2027-01-01T00:00:00Z"} | fields)
        return self.items[-1]

    def answer(self, method, path, query, content):
        if len(content.get("body", "")) > 65_536:
            return 422, {"message": "body is too long (maximum is 65536 characters)"}
        match method, path.split("/")[1:]:
            case "GET", ["api", "v3", "repos", owner, name] if f"{owner}/{name}" in self.repositories:
                number = self.repositories.index(f"{owner}/{name}") + 1
                account = {"id": number, "login": owner}
                return 200, {"id": number, "full_name": f"{owner}/{name}", "default_branch": "main", "owner": account}
            case "GET", ["api", "v3", "repos", "owner", "kernels", "pulls"]:
                items = [item for item in self.items if query.get("state", "open") in ("all", item["state"])]
                return self.page(path, query, items, 30)
            case "POST", ["api", "v3", "repos", "owner", "kernels", "pulls"]:
                owner, _, branch = content.pop("head").rpartition(":")
                repository = 2 if owner == "forker" else 1
                taken = any(item["state"] == "open" and item["head"]["ref"] == branch for item in self.items)
                if taken or not self.has_branch(repository, branch):
                    return 422, {"message": "Validation Failed"}
                if repository == 2 and content.get("maintainer_can_modify", True) and not self.may_grant_edits:
                    return 422, {"message": "Validation Failed", "errors": [{"field": "fork_collab"}]}
                return 201, self.add(branch, repository=repository, **content)
            case "PATCH", ["api", "v3", "repos", "owner", "kernels", "pulls", number]:
                self.items[int(number) - 1] |= content
                return 200, self.items[int(number) - 1]
            case "POST", ["api", "v3", "repos", "owner", "kernels", "issues", number, "labels"]:
                self.items[int(number) - 1]["labels"] += [{"name": name} for name in content["labels"]]
                return 200, self.items[int(number) - 1]["labels"]
        return 404, {"message": "Not Found"}

    def view(self, item):
        labels = [label["name"] for label in item["labels"]]
        return item | {"branch": item["head"]["ref"], "labels": labels, "is_open": item["state"] == "open"}

    def merged(self, item):
        item |= {"state": "closed", "merged_at": "2027-01-02T00:00:00Z"}


class GitLab(Mock):
    kind = "gitlab"

    def add(self, branch, body, repository=1, base="main", title="A change", **fields):
        number = len(self.items) + 1
        item = {"iid": number, "web_url": f"{self.url}/-/merge_requests/{number}", "state": "opened", "labels": []}
        item |= {"source_branch": branch, "source_project_id": repository, "target_branch": base, "title": title}
        self.items.append(item | {"description": body, "created_at": "2027-01-01T00:00:00.000Z"} | fields)
        return self.items[-1]

    def answer(self, method, path, query, content):
        match method, path.split("/")[1:]:
            case "GET", ["api", "v4", "projects", name] if unquote(name) in self.repositories:
                return 200, {"id": self.repositories.index(unquote(name)) + 1, "default_branch": "main"}
            case "GET", ["api", "v4", "projects", "1", "merge_requests"]:
                items = [item for item in self.items if query.get("state", "all") in ("all", item["state"])]
                return self.page(path, query, items, 20)
            case "POST", ["api", "v4", "projects", source, "merge_requests"]:
                branch = content["source_branch"]
                if any(item["state"] == "opened" and item["source_branch"] == branch for item in self.items):
                    return 409, {"message": ["Another open merge request already exists for this source branch"]}
                if content.get("target_project_id", int(source)) != 1 or not self.has_branch(int(source), branch):
                    return 400, {"message": "Bad request"}
                rest = content["description"], int(source), content["target_branch"], content["title"]
                return 201, self.add(branch, *rest)
            case "PUT", ["api", "v4", "projects", "1", "merge_requests", number]:
                item = self.items[int(number) - 1]
                item["labels"] += filter(None, content.pop("add_labels", "").split(","))
                item |= {"close": {"state": "closed"}, None: {}}[content.pop("state_event", None)] | content
                return 200, item
        return 404, {"message": "404 Not Found"}

    def view(self, item):
        shape = {"branch": item["source_branch"], "body": item["description"], "is_open": item["state"] == "opened"}
        return item | shape | {"draft": item["title"].startswith("Draft: ")}

    def merged(self, item):
        item["state"] = "merged"


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        mock, url = self.server, urlsplit(self.path.removeprefix(self.server.sub_path))
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith(mock.sub_path):
            return self.send(404, b"")
        credentials = self.headers.get_all("Authorization", [])
        if ".git/" in url.path:
            if len(credentials) != 1 or not base64.b64decode(credentials[0][6:]).endswith(f":{mock.token}".encode()):
                return self.send(401, b"", {"WWW-Authenticate": "Basic"})
            return self.serve_git(url, data)
        mock.log.append((self.command, url.path))
        if mock.script:
            answer = mock.script.pop(0)
        elif credentials != [f"Bearer {mock.token}"]:
            answer = 401, {"message": f"Bad credentials: {credentials}"}
        else:
            answer = mock.answer(self.command, url.path, dict(parse_qsl(url.query)), json.loads(data or "{}"))
        return self.send(answer[0], json.dumps(answer[1]).encode(), *answer[2:])

    do_GET = do_POST = do_PATCH = do_PUT = respond

    def serve_git(self, url, data):
        env = {"GIT_PROJECT_ROOT": str(self.server.folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "owner"}
        env |= {"PATH_INFO": url.path, "QUERY_STRING": url.query, "REQUEST_METHOD": self.command}
        env |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "PATH": os.defpath}
        env |= {"HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", "")}
        output = subprocess.run(["git", "http-backend"], env=env, input=data, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.send(int(headers.pop("Status", "200").split()[0]), content, headers)

    def send(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
