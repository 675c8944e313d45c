"""A fake Hugging Face Hub server on loopback, for use with the real client."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

DEFAULT_ATTRIBUTES = b"*.parquet filter=lfs diff=lfs merge=lfs -text\n"
MAX_COMMIT_FILES = 100
MAX_DIRECTORY_ENTRIES = 10_000
MAX_REGULAR_FILE_BYTES = 10 << 20
UPLOAD_PART_BYTES = 16 << 20


class DatasetFile(NamedTuple):
    data: bytes
    oid: str
    is_lfs: bool

    @classmethod
    def from_bytes(cls, data, is_lfs=False):
        if is_lfs:
            return cls(data, hashlib.sha256(data).hexdigest(), True)
        return cls(data, hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest(), False)


@dataclass
class FakeDataset:
    """A dataset. `commits` maps each commit id to its files, oldest first."""

    private: bool
    commits: dict = field(default_factory=dict)

    @property
    def latest_commit(self):
        return next(reversed(self.commits), "")

    @property
    def files(self):
        return self.commits.get(self.latest_commit, {})

    def commit_changes(self, changes):
        files = {path: file for path, file in (self.files | changes).items() if file}
        commit_id = hashlib.sha1(f"{self.latest_commit}{list(changes)}".encode()).hexdigest()
        self.commits[commit_id] = files

    def matches_rules(self, path, rules):
        patterns = [line.split()[0] for line in rules.splitlines() if line.strip()]
        return any(
            fnmatch(part, pattern) for pattern in patterns for part in [path, *path.split("/")]
        )

    def read_text(self, path):
        return self.files[path].data.decode(errors="replace") if path in self.files else ""


class HubResponseError(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.response = status, headers, {"error": message}


class FakeHubServer(ThreadingHTTPServer):
    """A fake Hub. API links point to `url`, and LFS links to `storage_url`.

    Changing `signing_key` expires the LFS links. `intercept(method, path)` runs before each
    request, and may return a replacement response.
    """

    request_queue_size = 128

    def __init__(self, token):
        super().__init__(("127.0.0.1", 0), _HubRequestHandler)
        self.token = token
        self.port = self.server_address[1]
        self.lock = threading.RLock()
        self.url = self.storage_url = f"http://127.0.0.1:{self.port}"
        self.datasets = {}
        self.objects = {}
        self.parts = {}
        self.page_size = 1000
        self.signing_key = "first"
        self.intercept = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore request errors, which occur when a test kills a client."""

    def create_dataset(self, name, private):
        self.datasets[name] = FakeDataset(private)
        self.datasets[name].commit_changes(
            {".gitattributes": DatasetFile.from_bytes(DEFAULT_ATTRIBUTES)}
        )
        return self.datasets[name]


class _HubRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        with self.server.lock:
            try:
                response = self.server.intercept(self.command, url.path)
                response = response or self._route_request(url.path)
            except HubResponseError as error:
                response = error.response
            except ValueError, KeyError, TypeError:
                response = HubResponseError(400, "Malformed request").response
        status, headers, data = response
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response_only(status)
        for header in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = _handle_request  # noqa: N815

    def _route_request(self, path):
        name_pattern = "([^/]+/[^/]+)"
        routes = {
            "POST /api/repos/create": self._create_repository,
            "POST /api/validate-yaml": self._validate_card,
            f"GET /api/datasets/{name_pattern}(?:/revision/main)?": self._get_dataset_info,
            f"GET /api/datasets/{name_pattern}/tree/main/(.+)": self._list_tree,
            f"POST /api/datasets/{name_pattern}/paths-info/main": self._get_paths_info,
            f"POST /api/datasets/{name_pattern}/preupload/main": self._handle_preupload,
            f"POST /api/datasets/{name_pattern}/commit/main": self._create_commit,
            rf"POST /datasets/{name_pattern}\.git/info/lfs/objects/batch": self._handle_lfs_batch,
            rf"POST /datasets/{name_pattern}\.git/info/lfs/objects/verify": self._verify_lfs_object,
            f"(?:GET|HEAD) /datasets/{name_pattern}/resolve/([^/]+)/(.+)": self._resolve_file,
            r"GET /storage/(\w+)": self._download_object,
            r"PUT /storage/(\w+)": self._store_object,
            r"PUT /storage/(\w+)/(\d+)": self._store_part,
            r"POST /storage/(\w+)": self._complete_multipart_upload,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, f"{self.command} {path}"):
                return handler(*map(unquote, match.groups()))
        raise HubResponseError(400, "The fake Hub has no such route")

    def _check_authorization(self, required):
        authorization = self.headers.get("Authorization")
        if authorization not in (None, f"Bearer {self.server.token}"):
            raise HubResponseError(401, "Invalid credentials in Authorization header")
        if required and not authorization:
            raise HubResponseError(401, "Invalid username or password.")

    def _get_dataset(self, name, for_write=False):
        dataset = self.server.datasets.get(name)
        self._check_authorization(required=for_write or not dataset or dataset.private)
        if not dataset:
            raise HubResponseError(404, "Repository not found", "RepoNotFound")
        return dataset

    def _create_repository(self):
        self._check_authorization(required=True)
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        url_field = {"url": f"{self.server.url}/datasets/{name}"}
        if name in self.server.datasets:
            return 409, {}, url_field | {"error": "You already created this dataset repo"}
        self.server.create_dataset(name, request.get("visibility") == "private")
        return 200, {}, url_field

    def _validate_card(self):
        if re.search("^license: unheard-of", json.loads(self.body)["content"], re.MULTILINE):
            return 400, {}, {"errors": [{"message": '"license" must be one of the known'}]}
        return 200, {}, {"errors": [], "warnings": [{"message": "empty or missing license"}]}

    def _get_dataset_info(self, name):
        return 200, {}, {"id": name, "sha": self._get_dataset(name).latest_commit}

    def _list_tree(self, name, directory):
        files = {
            path: file
            for path, file in self._get_dataset(name).files.items()
            if path.startswith(f"{directory}/")
        }
        if not files:
            raise HubResponseError(404, f"{directory} does not exist on main", "EntryNotFound")
        paths = {*files, *(path.rpartition("/")[0] for path in files)} - {directory}
        if self.query["recursive"].lower() != "true":
            paths = {path for path in paths if path.rpartition("/")[0] == directory}
        remaining_paths = sorted(path for path in paths if path > self.query.get("cursor", ""))
        page = remaining_paths[: self.server.page_size]
        headers = {}
        if page != remaining_paths:
            url = f"{self.server.url}{urlsplit(self.path).path}"
            query = f"recursive={self.query['recursive']}&cursor={quote(page[-1])}"
            headers["Link"] = f'<{url}?{query}>; rel="next"'
        return 200, headers, [_build_tree_entry(path, files.get(path)) for path in page]

    def _get_paths_info(self, name):
        files = self._get_dataset(name).files
        paths = parse_qs(self.body.decode())["paths"]
        return 200, {}, [_build_tree_entry(path, files[path]) for path in paths if path in files]

    def _handle_preupload(self, name):
        dataset = self._get_dataset(name, for_write=True)
        request = json.loads(self.body)
        files = []
        ignore_rules = request.get("gitIgnore") or dataset.read_text(".gitignore")
        for file in request["files"]:
            path = file["path"]
            existing_file = dataset.files.get(path)
            is_lfs = file["size"] > MAX_REGULAR_FILE_BYTES
            is_lfs |= b"\0" in base64.b64decode(file["sample"])
            is_lfs |= dataset.matches_rules(path, dataset.read_text(".gitattributes"))
            entry = {
                "path": path,
                "uploadMode": "lfs" if is_lfs else "regular",
                "shouldIgnore": dataset.matches_rules(path, ignore_rules),
                "oid": existing_file and existing_file.oid,
            }
            files.append(entry)
        return 200, {}, {"files": files}

    def _handle_lfs_batch(self, name):
        self._get_dataset(name, for_write=True)
        objects = json.loads(self.body)["objects"]
        for lfs_object in objects:
            if lfs_object["oid"] not in self.server.objects:
                upload_action = {"href": self._make_signed_url(lfs_object["oid"])}
                if lfs_object["size"] > UPLOAD_PART_BYTES:
                    part_numbers = range(1, -(-lfs_object["size"] // UPLOAD_PART_BYTES) + 1)
                    part_urls = {
                        f"{part_number:05}": self._make_signed_url(
                            f"{lfs_object['oid']}/{part_number}"
                        )
                        for part_number in part_numbers
                    }
                    upload_action["header"] = part_urls | {"chunk_size": str(UPLOAD_PART_BYTES)}
                verify_action = {
                    "href": f"{self.server.url}/datasets/{name}.git/info/lfs/objects/verify"
                }
                lfs_object["actions"] = {"upload": upload_action, "verify": verify_action}
        return 200, {}, {"transfer": "basic", "objects": objects}

    def _verify_lfs_object(self, name):
        self._get_dataset(name, for_write=True)
        return 200 if json.loads(self.body)["oid"] in self.server.objects else 404, {}, b""

    def _create_commit(self, name):
        dataset = self._get_dataset(name, for_write=True)
        changes = {}
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", dataset.latest_commit) != dataset.latest_commit:
            raise HubResponseError(
                412, "A commit has happened since. Please refresh and try again."
            )
        for line in lines:
            value = line["value"]
            is_lfs = line["key"] == "lfsFile"
            if is_lfs:
                changes[value["path"]] = DatasetFile(
                    self.server.objects[value["oid"]], value["oid"], True
                )
            else:
                changes[value["path"]] = DatasetFile.from_bytes(
                    base64.b64decode(value["content"], validate=True)
                )
        paths = [PurePosixPath(path) for path in dataset.files | changes]
        entry_counts = Counter(
            entry_path.parent for entry_path in {*paths, *(path.parent for path in paths)}
        )
        if len(changes) > MAX_COMMIT_FILES or max(entry_counts.values()) > MAX_DIRECTORY_ENTRIES:
            raise HubResponseError(400, "Too many files in a commit, or in a directory")
        dataset.commit_changes(changes)
        url = f"{self.server.url}/datasets/{name}/commit/{dataset.latest_commit}"
        return 200, {}, {"commitUrl": url, "commitOid": dataset.latest_commit}

    def _resolve_file(self, name, revision, path):
        dataset = self._get_dataset(name)
        commit = dataset.latest_commit if revision == "main" else revision
        if commit not in dataset.commits:
            raise HubResponseError(404, "Invalid rev id", "RevisionNotFound")
        if not (file := dataset.commits[commit].get(path)):
            raise HubResponseError(404, "Entry not found", "EntryNotFound")
        if file.is_lfs:
            return 302, {"X-Repo-Commit": commit, "Location": self._make_signed_url(file.oid)}, b""
        return self._build_range_response(
            file.data, {"X-Repo-Commit": commit, "ETag": f'"{file.oid}"'}
        )

    def _make_signed_url(self, name):
        return f"{self.server.storage_url}/storage/{name}?signature={self.server.signing_key}"

    def _check_signature(self):
        if self.query.get("signature") != self.server.signing_key:
            raise HubResponseError(403, "Request has expired")

    def _download_object(self, oid):
        self._check_signature()
        return self._build_range_response(self.server.objects[oid], {})

    def _store_object(self, oid):
        self._check_signature()
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HubResponseError(400, "The checksum does not match")
        self.server.objects[oid] = self.body
        return 200, {}, b""

    def _store_part(self, oid, part_number):
        self._check_signature()
        self.server.parts[oid, int(part_number)] = self.body
        return 200, {"ETag": f'"{part_number}"'}, b""

    def _complete_multipart_upload(self, oid):
        part_numbers = [part["partNumber"] for part in json.loads(self.body)["parts"]]
        self.body = b"".join(self.server.parts[oid, part_number] for part_number in part_numbers)
        return self._store_object(oid)

    def _build_range_response(self, data, headers):
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers, data
        first_byte = int(match[1])
        last_byte = min(int(match[2]), len(data) - 1)
        if first_byte > last_byte:
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        range_header = {"Content-Range": f"bytes {first_byte}-{last_byte}/{len(data)}"}
        return 206, headers | range_header, data[first_byte : last_byte + 1]


def _build_tree_entry(path, file):
    if file is None:
        return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
    return {"type": "file", "path": path, "oid": file.oid, "size": len(file.data)}
