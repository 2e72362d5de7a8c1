"""Routes that write: repos, LFS uploads, commits and pull requests."""

import base64
import json

import yaml

from tests.hub.reading import MODEL, REPO
from tests.hub.state import Commit, PullRequest, Refusal, Repo, git_oid, is_lfs

DATE = "2026-01-01T00:00:00.000Z"


def writable(hub, call, repo_id, revision="main"):
    """The repo, if the caller may write to that revision or, with `create_pr`, propose to."""
    repo = hub.find(repo_id, call)
    if not call.account or not call.account.can_write:
        raise Refusal(403 if call.account else 401, "You do not have the rights to write")
    if call.query.get("create_pr") or revision is None:
        if repo.prs_disabled and call.query.get("create_pr"):
            raise Refusal(403, "Discussions are disabled for this repo")
    elif not repo.owned_by(call.account):
        own = [f"refs/pr/{n}" for n, pr in enumerate(repo.prs, 1) if pr.author == call.account.name]
        if revision not in own:
            raise Refusal(403, "Forbidden: pass `create_pr=1` to create a Pull Request")
    return repo


def create(hub, call):
    if not call.account:
        raise Refusal(401, "Invalid credentials in Authorization header")
    request = call.json
    repo = Repo(f"{request['organization'] or call.account.name}/{request['name']}")
    if not call.account.can_write or not repo.owned_by(call.account):
        raise Refusal(403, "You don't have the rights to create a model under this namespace")
    section = "spaces/" if request.get("type") == "space" else ""
    url = f"{hub.url}/{section}{repo.id}"
    if repo.id in hub.repos:
        raise Refusal(409, "You already created this model repo", url=url)
    repo.private = request.get("visibility") == "private"
    hub.repos[repo.id] = repo
    return 200, {}, {"url": url}


def delete(hub, call):
    repo = writable(hub, call, f"{call.json['organization']}/{call.json['name']}")
    del hub.repos[repo.id]
    return 200, {}, {}


def settings(hub, call, repo_id):
    repo = writable(hub, call, repo_id)
    repo.gated = call.json.get("gated", repo.gated)
    if "visibility" in call.json:
        repo.private = call.json["visibility"] == "private"
    return 200, {}, {}


def auth_check(hub, call, repo_id):
    writable(hub, call, repo_id)
    return 200, {}, {}


def validate_yaml(hub, call):
    content = call.json["content"]
    metadata = yaml.safe_load(content.split("---\n")[1]) if content.startswith("---\n") else {}
    link = metadata.get("license_link", "https://")
    if not isinstance(metadata.get("tags", []), list) or link.startswith("javascript:"):
        raise Refusal(400, "Invalid metadata", errors=[{"message": "metadata is not valid"}])
    return 200, {}, {"errors": [], "warnings": []}


def preupload(hub, call, repo_id, revision):
    files = writable(hub, call, repo_id, revision).at(revision).files
    answers = []
    for file in call.json["files"]:
        path = file["path"]
        lfs = is_lfs(file["path"], file["size"])
        oid = path in files and (hub.sha256(files[path]) if lfs else git_oid(files[path]))
        mode = "lfs" if lfs else "regular"
        answers.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid or None})
    return 200, {}, {"files": answers}


def lfs_batch(hub, call, repo_id):
    writable(hub, call, repo_id, None)
    objects = []
    for wanted in call.json["objects"]:
        href = f"{hub.cdn}/upload/{wanted['oid']}"
        signature = f"?signed={hub.link_epoch}"
        upload = {"href": href + signature}
        if wanted["size"] > hub.part_bytes:
            numbers = range(1, -(-wanted["size"] // hub.part_bytes) + 1)
            parts = {f"{number:05}": f"{href}/{number}{signature}" for number in numbers}
            upload["header"] = {"chunk_size": str(hub.part_bytes), **parts}
        objects.append(wanted if wanted["oid"] in hub.objects else {**wanted, "actions": {"upload": upload}})
    return 200, {}, {"transfer": "basic", "objects": objects}


def put_object(hub, call, oid, part):
    if call.token or "transfer-encoding" in call.headers:
        raise Refusal(400, "S3 takes neither a token nor a body of unknown length")
    if call.query["signed"] != str(hub.link_epoch):
        raise Refusal(403, "Request has expired")
    if part:
        hub.parts[oid, int(part)] = call.body
    else:
        _store(hub, oid, call.body)
    call.body = b""
    return 200, {"ETag": f'"{part}"'}, b""


def complete_object(hub, call, oid):
    _store(hub, oid, hub.joined(hub.parts.pop((oid, part["partNumber"])) for part in call.json["parts"]))
    return 200, {}, {}


def _store(hub, oid, data):
    if hub.sha256(data) != oid:
        raise Refusal(400, "The content does not match its hash")
    hub.objects[oid] = data


def commit(hub, call, repo_id, revision):
    repo = writable(hub, call, repo_id, revision)
    header, *operations = (json.loads(line) for line in call.body.splitlines())
    header = header["value"]
    branch = repo.branch(revision)
    base = repo.at(header.get("parentCommit", revision))
    if base is not branch[-1] and not call.query.get("create_pr"):
        raise Refusal(412, "A commit has happened since. Please refresh and try again.")
    files = dict(base.files)
    for operation in operations:
        value = operation["value"]
        if operation["key"] == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif operation["key"] == "lfsFile":
            if value["oid"] not in hub.objects:
                raise Refusal(400, f"LFS pointer pointed to a file that does not exist: {value['path']}")
            files[value["path"]] = hub.objects[value["oid"]]
        elif files.pop(value["path"], None) is None:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
    new = Commit(files, header["summary"], call.account.name)
    body = {"commitUrl": f"{hub.url}/{repo.id}/commit/{new.sha}", "commitOid": new.sha}
    if call.query.get("create_pr"):
        repo.prs.append(PullRequest(new.title, header["description"], new.author, [new]))
        return 200, {}, {**body, "pullRequestUrl": f"{hub.url}/{repo.id}/discussions/{len(repo.prs)}"}
    branch.append(new)
    return 200, {}, body


def _discussion(repo, number):
    pr = repo.prs[number - 1]
    body = {"num": number, "title": pr.title, "author": {"name": pr.author}, "status": pr.status}
    return {**body, "createdAt": DATE, "isPullRequest": True, "repo": {"name": repo.id, "type": "model"}}


def _description(pr):
    data = {"edited": False, "hidden": False, "latest": {"raw": pr.description}}
    return {"id": "c0", "type": "comment", "createdAt": DATE, "author": {"name": pr.author}, "data": data}


def discussions(hub, call, repo_id):
    repo = hub.find(repo_id, call)
    if repo.prs_disabled:
        raise Refusal(403, "Discussions are disabled for this repo")
    listed = [
        _discussion(repo, number)
        for number, pr in enumerate(repo.prs, 1)
        if call.query.get("author", pr.author) == pr.author
        and call.query.get("status", "all") in ("all", pr.status)
    ][::-1]
    start = int(call.query.get("p", 0)) * hub.page_size
    return (
        200,
        {},
        {"count": len(listed), "start": start, "discussions": listed[start : start + hub.page_size]},
    )


def discussion(hub, call, repo_id, number):
    repo = hub.find(repo_id, call)
    details = {"changes": {"base": "refs/heads/main"}, "filesWithConflicts": []}
    return (
        200,
        {},
        {**_discussion(repo, int(number)), **details, "events": [_description(repo.prs[int(number) - 1])]},
    )


def edit_description(hub, call, repo_id, number):
    pr = writable(hub, call, repo_id, f"refs/pr/{number}").prs[int(number) - 1]
    pr.description = call.json["content"]
    return 200, {}, {"updatedComment": _description(pr)}


def rename(hub, call, repo_id, number):
    pr = writable(hub, call, repo_id, f"refs/pr/{number}").prs[int(number) - 1]
    data = {"from": pr.title, "to": call.json["title"]}
    pr.title = data["to"]
    return 200, {}, {"newTitle": {**_description(pr), "type": "title-change", "data": data}}


def change_status(hub, call, repo_id, number):
    pr = writable(hub, call, repo_id, f"refs/pr/{number}").prs[int(number) - 1]
    pr.status = call.json["status"]
    return (
        200,
        {},
        {"newStatus": {**_description(pr), "type": "status-change", "data": {"status": pr.status}}},
    )


ROUTES = [
    ("POST", "/api/repos/create", create),
    ("DELETE", "/api/repos/delete", delete),
    ("POST", "/api/validate-yaml", validate_yaml),
    ("PUT", f"{MODEL}/settings", settings),
    ("GET", f"{MODEL}/auth-check/write", auth_check),
    ("POST", f"{MODEL}/preupload/([^/]+)", preupload),
    ("POST", rf"(?:/spaces)?/{REPO}\.git/info/lfs/objects/batch", lfs_batch),
    ("PUT", r"/upload/(\w+)(?:/(\d+))?", put_object),
    ("POST", r"/upload/(\w+)", complete_object),
    ("POST", f"{MODEL}/commit/([^/]+)", commit),
    ("GET", f"{MODEL}/discussions", discussions),
    ("GET", rf"{MODEL}/discussions/(\d+)", discussion),
    ("POST", rf"{MODEL}/discussions/(\d+)/comment/c0/edit", edit_description),
    ("POST", rf"{MODEL}/discussions/(\d+)/title", rename),
    ("POST", rf"{MODEL}/discussions/(\d+)/status", change_status),
]
