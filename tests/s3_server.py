"""MinIO on loopback, for tests. It is looked for in the virtual environment's minio/, and on the PATH."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

KEY_ID, SECRET = "made-up-key-id", "made-up-secret-key"


def program():
    return shutil.which("minio", path=f"{sys.prefix}/minio/bin") or shutil.which("minio")


def is_installed():
    return program() is not None


class S3Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.process = None

    @property
    def variables(self):
        """What points botocore and TensorStore at this server alone, with no look-up of a cloud's metadata."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ENDPOINT_URL_S3": f"http://{self.address}",
            "TENSORSTORE_S3_ENDPOINT": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        environment = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder), **quiet}
        command = [program(), "server", "--quiet", "--address", self.address, str(self.folder / "data")]
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                direct.open(f"http://{self.address}/minio/health/cluster", timeout=10).close()
                return
            except OSError:
                time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"minio did not start: {(self.folder / 'log').read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()
