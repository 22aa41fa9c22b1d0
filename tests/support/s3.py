"""A real S3 server on loopback."""

import contextlib
import json
import os
import subprocess

import httpx

from cog_llm.system.net import LOOPBACK, free_port

from . import ROOT
from .processes import wait_for

KEY = "test-key"
SECRET = "test-SECRET-key"
_READ_BY_ALL = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject"]}


class S3:
    """Has the buckets `private` and `public`."""

    def __init__(self, url):
        self.url = url
        self.anonymous = {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"}
        # So that no test asks a cloud for the machine's credentials, or reads the user's.
        self.anonymous["AWS_METADATA_ENDPOINT"] = url
        self.anonymous |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        self.env = self.anonymous | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def curl(self, path, *words):
        command = ["curl", "-sSf", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        command += ["-u", f"{KEY}:{SECRET}", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        return subprocess.check_output([*command, *words, f"{self.url}/{path}"])


@contextlib.contextmanager
def s3_server(folder):
    program = subprocess.check_output([ROOT / "scripts/s3-server"], text=True).strip()
    address = f"{LOOPBACK}:{free_port()}"
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--quiet", "--address", address, folder / "data"]
    s3 = S3(f"http://{address}")

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{s3.url}/minio/health/cluster", trust_env=False).is_success
        return False

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_ready)
            for bucket in ("private", "public"):
                s3.curl(bucket, "-X", "PUT")
            statement = _READ_BY_ALL | {"Resource": ["arn:aws:s3:::public/*"]}
            policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
            s3.curl("public?policy=", "-X", "PUT", "-d", policy)
            yield s3
        finally:
            process.kill()
