"""Routes that read: repo info, paged listings, and ranged files through a redirect."""

import posixpath
from urllib.parse import parse_qs, quote, urlencode

from tests.hub.state import Refusal, git_oid, is_lfs

REPO = r"([^/]+/[^/]+)"
MODEL = f"/api/(?:models|spaces)/{REPO}"


def whoami(hub, call):
    if not call.account:
        raise Refusal(401, "Invalid credentials in Authorization header")
    role = "write" if call.account.can_write else "read"
    orgs = [{"name": name, "roleInOrg": "write"} for name in call.account.orgs]
    return 200, {}, {"name": call.account.name, "orgs": orgs, "auth": {"accessToken": {"role": role}}}


def info(hub, call, repo_id, revision):
    repo = hub.find(repo_id, call)
    commit = repo.at(revision or "main")
    siblings = [{"rfilename": path} for path in commit.files]
    body = {"id": repo.id, "sha": commit.sha, "private": repo.private, "gated": repo.gated}
    return 200, {}, {**body, "siblings": siblings}


def refs(hub, call, repo_id):
    main = {"name": "main", "ref": "refs/heads/main", "targetCommit": hub.find(repo_id, call).at("main").sha}
    return 200, {}, {"branches": [main], "tags": [], "converts": []}


def tree(hub, call, repo_id, revision, folder):
    files = hub.find(repo_id, call).at(revision).files
    prefix = f"{folder}/" if folder else ""
    folders = sorted({posixpath.dirname(path) for path in files} - {""})
    entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in folders]
    for path, data in sorted(files.items()):
        entry = {"type": "file", "path": path, "size": len(data)}
        if is_lfs(path, len(data)):
            lfs = {"oid": hub.sha256(data), "size": len(data), "pointerSize": 130}
            entries.append({**entry, "oid": git_oid(lfs["oid"].encode()), "lfs": lfs})
        else:
            entries.append({**entry, "oid": git_oid(data)})
    entries = [entry for entry in entries if entry["path"].startswith(prefix)]
    if not entries:
        raise Refusal(404, "Entry not found", "EntryNotFound")
    if call.query.get("recursive", "").lower() != "true":
        entries = [entry for entry in entries if "/" not in entry["path"].removeprefix(prefix)]
    start = int(call.query.get("cursor", 0))
    stop = start + hub.page_size
    link = f'<{hub.url}{call.path}?{urlencode({**call.query, "cursor": stop})}>; rel="next"'
    return 200, {"Link": link} if stop < len(entries) else {}, entries[start:stop]


def paths_info(hub, call, repo_id, revision):
    files = hub.find(repo_id, call).at(revision).files
    paths = [path for path in parse_qs(call.body.decode())["paths"] if path in files]
    entries = [
        {"type": "file", "path": path, "size": len(files[path]), "oid": git_oid(files[path])}
        for path in paths
    ]
    return 200, {}, entries


def resolve(hub, call, repo_id, revision, path):
    repo = hub.find(repo_id, call)
    granted = repo.owned_by(call.account) or (call.account and call.account.name in repo.granted)
    if repo.gated and not granted and path != "README.md":
        raise Refusal(403 if call.account else 401, "Access is restricted", "GatedRepo")
    commit = repo.at(revision)
    if path not in commit.files:
        raise Refusal(404, "Entry not found", "EntryNotFound")
    data = commit.files[path]
    headers = {"X-Repo-Commit": commit.sha}
    if not is_lfs(path, len(data)):
        return _ranged(call, data, {**headers, "ETag": f'"{git_oid(data)}"'})
    oid = hub.sha256(data)
    hub.objects[oid] = data
    headers |= {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(data)}
    # As on the real Hub, a link that was resolved with a Range serves that range alone.
    signature = urlencode({"signed": hub.link_epoch, "range": call.headers.get("range", "")})
    return 302, {**headers, "Location": f"{hub.cdn}/cdn/{oid}/{quote(path)}?{signature}"}, b""


def page(hub, call, repo_id):
    return 200, {"Content-Type": "text/plain"}, hub.find(repo_id, call).files["README.md"]


def cdn(hub, call, oid):
    if call.token:
        raise Refusal(400, "A token was sent to the CDN")
    if call.query.get("signed") != str(hub.link_epoch):
        raise Refusal(403, "Request has expired")
    if "range" in call.query and call.query["range"] != call.headers.get("range"):
        raise Refusal(403, "invalid range")
    return _ranged(call, hub.objects[oid], {})


def _ranged(call, data, headers):
    if "range" not in call.headers:
        return 200, headers, data
    first, last = call.headers["range"].removeprefix("bytes=").split("-")
    start = int(first)
    stop = min(int(last or len(data)) + 1, len(data))
    headers = {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return 206, headers, memoryview(data)[start:stop]


ROUTES = [
    # Any repo also answers as a dataset.
    ("GET", rf"/api/datasets/{REPO}(?:/revision/([^/]+))?", info),
    ("POST", rf"/api/datasets/{REPO}/paths-info/([^/]+)", paths_info),
    ("GET", rf"/datasets/{REPO}/resolve/([^/]+)/(.+)", resolve),
    ("GET", "/api/whoami-v2", whoami),
    ("GET", f"{MODEL}(?:/revision/([^/]+))?", info),
    ("GET", f"{MODEL}/refs", refs),
    ("GET", f"{MODEL}/tree/([^/]+)(?:/(.+))?", tree),
    ("GET", f"/(?!oauth|api|\\.){REPO}", page),
    ("GET", "/cdn/([0-9a-f]+)/.*", cdn),
    ("GET", f"/{REPO}/resolve/([^/]+)/(.+)", resolve),
]
