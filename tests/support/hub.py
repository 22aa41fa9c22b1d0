"""A loopback server that speaks the Hub's protocol."""

import json

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
TOKEN = "hf_verysecrettoken"


def publish(server, folder, revision="main", repo="org/name", commit=None):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    commit = commit or COMMITS[revision]
    files = {str(p.relative_to(folder)): p.read_bytes() for p in paths}
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    page = f"/api/models/{repo}" + ("" if revision == "main" else f"/revision/{revision}")
    server.files[page] = server.files[f"/api/models/{repo}/revision/{commit}"] = json.dumps(
        {"id": repo, "sha": commit, "siblings": siblings}
    ).encode()
    for name, data in files.items():
        server.files[f"/{repo}/resolve/{commit}/{name}"] = (200, {"X-Repo-Commit": commit}, data)
