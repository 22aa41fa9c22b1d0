"""A loopback server that speaks the Hub's protocol."""

import json
import shutil
from pathlib import Path

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
TOKEN = "hf_verysecrettoken"


def publish(server, folder, revision="main", repo="org/name", commit=None, **about):
    """Have the file server answer for the folder as the Hub does for a model."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    commit = commit or COMMITS[revision]
    files = {str(p.relative_to(folder)): p.read_bytes() for p in paths}
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    page = f"/api/models/{repo}" + ("" if revision == "main" else f"/revision/{revision}")
    server.files[page] = server.files[f"/api/models/{repo}/revision/{commit}"] = json.dumps(
        {"id": repo, "sha": commit, "siblings": siblings, **about}
    ).encode()
    for name, data in files.items():
        server.files[f"/{repo}/resolve/{commit}/{name}"] = (200, {"X-Repo-Commit": commit}, data)


def leave_in_the_hubs_cache(folder, without="", repo="org/name", commit=COMMITS["main"]):
    """Put a model in ./cache as another program's download would, less some of its files."""
    root = Path("cache/huggingface", f"models--{repo.replace('/', '--')}")
    shutil.copytree(folder, root / "snapshots" / commit, ignore=shutil.ignore_patterns(without))
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
