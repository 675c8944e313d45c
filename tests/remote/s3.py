"""Real MinIO and Garage servers on loopback."""

import itertools
import os
import subprocess
import time
from contextlib import closing, contextmanager

import requests
from obstore.store import S3Store

from tests.remote.proxy import FaultProxy
from tests.remote.servers import find_free_port, require_program, run_server

KEY_ID = "GK" + "0" * 24
SECRET = "5ec2e7" * 10 + "abcd"


def build_aws_environment(endpoint):
    """Return variables that set the keys and the endpoint, so no client queries a cloud service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextmanager
def start_minio(directory):
    """Start MinIO with the bucket `pools`, and yield its port."""
    (directory / "data/pools").mkdir(parents=True)
    port = find_free_port()
    command = [require_program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(directory)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with run_server([*command, directory / "data"], port, directory / "log", env=os.environ | env):
        while not requests.get(f"http://127.0.0.1:{port}/minio/health/cluster").ok:
            time.sleep(0.05)
        yield port


@contextmanager
def start_garage(directory):
    """Start Garage with the bucket `pools`, and yield its port."""
    port = find_free_port()
    rpc_port = find_free_port()
    config_path = directory / "garage.toml"
    config_path.write_text(
        f'metadata_dir = "{directory}/meta"\ndata_dir = "{directory}/data"\n'
        "replication_factor = 1\n"
        f'rpc_bind_addr = "127.0.0.1:{rpc_port}"\nrpc_public_addr = "127.0.0.1:{rpc_port}"\n'
        f'rpc_secret = "{SECRET}"\n'
        f'[s3_api]\ns3_region = "us-east-1"\napi_bind_addr = "127.0.0.1:{port}"\n'
    )
    command = [require_program("garage"), "-c", config_path]

    def run_garage_command(arguments):
        process = subprocess.run([*command, *arguments.split()], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    with run_server([*command, "server"], port, directory / "log"):
        run_garage_command(f"layout assign -z here -c 1G {run_garage_command('node id -q')[:16]}")
        run_garage_command("layout apply --version 1")
        run_garage_command("bucket create pools")
        run_garage_command(f"key import --yes {KEY_ID} {SECRET}")
        run_garage_command(f"bucket allow --read --write pools --key {KEY_ID}")
        yield port


class S3Service:
    secret = SECRET

    def __init__(self, proxy):
        self.proxy = proxy
        self.env = build_aws_environment(proxy.url)
        self._counter = itertools.count()
        self.invalid_env = self.env | {"AWS_SECRET_ACCESS_KEY": SECRET[::-1]}

    def create_url(self):
        return f"s3://pools/a team/pool-{next(self._counter)}"

    def _create_store(self, url):
        return S3Store(
            "pools",
            prefix=url.removeprefix("s3://pools/"),
            endpoint=f"http://127.0.0.1:{self.proxy.upstream_port}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )

    def corrupt_file(self, url, name, data):
        if data is None:
            self._create_store(url).delete(name)
        else:
            self._create_store(url).put(name, data)

    def create_checkpoint(self, url):
        return {metadata["path"] for metadata in self._create_store(url).list().collect()}

    def restore_checkpoint(self, url, checkpoint):
        for name in self.create_checkpoint(url) - checkpoint:
            self.corrupt_file(url, name, None)


@contextmanager
def start_service(directory):
    with start_minio(directory) as port, closing(FaultProxy(port)) as proxy:
        yield S3Service(proxy)
