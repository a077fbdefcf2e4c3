"""What is particular to GCS: resumable uploads, and application default credentials."""

import base64
import json
import subprocess
import time

import pytest
from cloud import proxy as faults
from cloud.driver import MIB, Code, fails, pattern
from cloud.proxy import FaultProxy
from cloud.web import Response, Server, free_port, json_response

SIZE = 5 * MIB + 3
UNIT = 256 * 1024


def is_chunk(request):
    return "upload_id" in request.query and request.length > 0


def ranges(bucket):
    return [r.headers["content-range"] for r in bucket.proxy.requests if "upload_id" in r.query]


def sessions(bucket):
    return len({r.query["upload_id"] for r in bucket.proxy.requests if "upload_id" in r.query})


def keep_only(count):
    """The server keeps the start of a chunk and answers 308."""

    def fault(proxy, request):
        start = int(request.headers["content-range"].split()[1].partition("-")[0])
        request.body = request.body[:count]
        request.headers["content-range"] = f"bytes {start}-{start + count - 1}/{SIZE}"
        return proxy.forward(request)

    return fault


@pytest.fixture
def store(gcs, open_store):
    return open_store(gcs.location)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_partial_308_is_resumed_from_its_range(gcs, store, streamed):
    gcs.proxy.inject(faults.answer(Response(308)), is_chunk)
    gcs.proxy.inject(keep_only(3 * UNIT), is_chunk, times=2)
    store.write("shard", size=SIZE, streamed=streamed)
    assert ranges(gcs) == [f"bytes {n * UNIT}-{SIZE - 1}/{SIZE}" for n in (0, 0, 3, 6)]
    assert gcs.get("shard") == pattern(SIZE)


def test_after_a_failure_the_server_is_asked_what_it_has(gcs, store):
    gcs.proxy.inject(lambda *call: keep_only(UNIT)(*call) and gcs.server.error(503), is_chunk)
    store.write("shard", size=SIZE)
    assert ranges(gcs)[1:] == [f"bytes */{SIZE}", f"bytes {UNIT}-{SIZE - 1}/{SIZE}"]
    assert gcs.get("shard") == pattern(SIZE)


def test_an_upload_that_makes_no_progress_ends(gcs, open_store):
    gcs.proxy.inject(faults.answer(Response(308)), is_chunk, times=None)
    with fails(Code.STORAGE, "shard", "kept nothing new"):
        open_store(gcs.location, STEPWELL_STORAGE_TIMEOUT="4 s").write("shard", size=SIZE)


def test_a_range_beyond_what_was_sent_is_not_believed(gcs, store):
    gcs.proxy.inject(faults.answer(Response(308, headers={"range": f"bytes=0-{SIZE}"})), is_chunk)
    with fails(Code.STORAGE, "claims to have"):
        store.write("shard", size=SIZE)


@pytest.mark.parametrize("status", [404, 410])
def test_an_expired_session_is_started_again(gcs, store, status):
    gcs.proxy.inject(keep_only(UNIT), is_chunk)
    gcs.proxy.inject(faults.answer(gcs.server.error(status)), is_chunk)
    store.write("shard", size=SIZE)
    assert sum(request.method == "POST" for request in gcs.proxy.requests) == 2
    assert gcs.get("shard") == pattern(SIZE)


def test_an_object_that_always_arrives_damaged_is_removed(gcs, store):
    gcs.proxy.inject(faults.flip_bit, is_chunk, times=None)
    with fails(Code.STORAGE, "shard", "CRC32C"):
        store.write("shard", size=SIZE)
    assert gcs.objects() == []


def test_the_session_url_is_neither_shown_nor_followed_elsewhere(gcs, store, serve):
    elsewhere = serve(lambda request: Response())
    secret = "ADPycdt-private-session-id"
    location = f"{elsewhere.url}/upload/storage/v1/b/{gcs.name}/o?upload_id={secret}"
    gcs.proxy.inject(faults.answer(Response(headers={"location": location})))
    gcs.proxy.inject(faults.answer(gcs.server.error(403, message=f"Not for {location}")))
    with fails(Code.DENIED, "Not for", without=[secret]):
        store.write("shard", size=SIZE)
    assert elsewhere.connections == 0


def test_a_name_written_too_often_waits_a_second(gcs, store):
    gcs.proxy.inject(faults.answer(gcs.server.error(429, "rateLimitExceeded")))
    start = time.monotonic()
    store.put("live/owner", content="2")
    assert time.monotonic() - start >= 1
    assert gcs.get("live/owner") == b"2"


def test_bare_404s_from_the_emulator_still_tell_bucket_from_object(gcs, open_store):
    bare = {"STORAGE_EMULATOR_HOST": f"127.0.0.1:{gcs.server.port}"}
    assert open_store(gcs.location, **bare).read("k") is None
    with fails(Code.INVALID, "there is no bucket 'mistyped'"):
        open_store("gs://mistyped/run", **bare).read("k")


def test_what_is_replaced_may_not_be_cached(gcs, store):
    bodies = []
    gcs.proxy.inject(lambda proxy, request: bodies.append(request.body) or proxy.forward(request))
    store.put("live/owner", content="1")
    metadata = json.loads(bodies[0].split(b"\r\n")[3])
    assert (metadata["name"], metadata["cacheControl"]) == ("runs/a/live/owner", "no-store")


def test_tidy_removes_the_empty_folders_of_a_hierarchical_bucket(gcs, store):
    folders = gcs.server.folders[gcs.name] = set()
    gone = ["steps/1 a/state/rank", "steps/1 ab/model", "steps/2/state/rank"]
    for key in [*gone, "steps/2/kept"]:
        store.put(key)
    store.remove(keys=gone)
    for folder in ("steps/1 a", "steps/2", "steps/absent"):
        store.tidy(folder)
    above = {"runs/", "runs/a/"}
    assert folders - above == {f"runs/a/steps/{name}" for name in ("", "1 ab/", "2/")}
    store.remove(keys=["steps/2/kept"])
    store.tidy("")
    assert folders == above


def test_folders_that_cannot_be_removed_fail_nothing(gcs, store, open_store):
    flat = open_store(gcs.location)
    flat.tidy("steps/1")
    flat.tidy("steps/2")
    assert (len(gcs.proxy.requests), flat.log) == (1, "")
    gcs.server.folders[gcs.name] = set()
    gcs.proxy.inject(faults.answer(gcs.server.error(403)), lambda r: r.method == "DELETE", None)
    store.tidy("steps/1")
    store.tidy("steps/2")
    assert store.log.count("storage.folders.delete") == 1


def decode(text):
    return base64.urlsafe_b64decode(text + "==")


class Google:
    """The OAuth token service and the metadata server."""

    def __init__(self):
        self.forms = []
        self.issued = 0
        self.lifetime = 3600
        self.refusal = None

    def __call__(self, request):
        flavor = {"metadata-flavor": "Google"}
        if request.path == "/token":
            self.forms.append(request.form)
            source = "key" if "assertion" in request.form else "user"
        elif request.headers.get("metadata-flavor") != "Google":
            return Response(403)
        elif request.path == "/computeMetadata/v1/instance/service-accounts/default/token":
            source = "machine"
        else:
            return Response(headers=flavor)
        if self.refusal:
            return self.refusal
        self.issued += 1
        token = {"access_token": f"{source}-token-{self.issued}", "expires_in": self.lifetime}
        return json_response(token, headers=flavor)


@pytest.fixture
def google(gcs, serve, environment, certificate, cleanup):
    """Has the store send credentials, which takes an https endpoint in place of the emulator's."""
    mock = Google()
    mock.server = serve(mock)
    mock.storage = cleanup(FaultProxy(gcs.server.forward, certificate))
    mock.sent = lambda: mock.storage.requests[-1].headers.get("authorization")
    del environment["STORAGE_EMULATOR_HOST"]
    environment["STEPWELL_GCS_ENDPOINT"] = mock.storage.url
    environment["SSL_CERT_FILE"] = str(certificate.file)
    environment["GCE_METADATA_HOST"] = mock.server.host
    return mock


@pytest.fixture
def user_file(google, tmp_path):
    path = tmp_path / "home/.config/gcloud/application_default_credentials.json"
    path.parent.mkdir(parents=True)
    fields = {"client_id": "id", "client_secret": "shh", "refresh_token": "1//private+refresh"}
    fields |= {"type": "authorized_user", "token_uri": f"{google.server.url}/token"}
    path.write_text("\ufeff" + json.dumps(fields, indent=1).replace("\n", "\r\n"))
    return path


@pytest.fixture
def key_file(google, tmp_path, certificate):
    fields = {"type": "service_account", "client_email": "job@example.invalid"}
    fields |= {"private_key": certificate.key.read_text(), "private_key_id": "k1"}
    path = tmp_path / "key.json"
    path.write_text(json.dumps(fields | {"token_uri": f"{google.server.url}/token"}))
    return path


def test_each_source_works_and_beats_the_ones_after_it(gcs, google, open_store, request):
    def sent(**variables):
        assert open_store(gcs.location, NO_GCE_CHECK=None, **variables).read("k") is None
        return google.sent()

    assert sent() == "Bearer machine-token-1"
    request.getfixturevalue("user_file")
    assert sent() == "Bearer user-token-2"
    assert google.forms[0] == {
        "grant_type": "refresh_token",
        "client_id": "id",
        "client_secret": "shh",
        "refresh_token": "1//private+refresh",
    }
    key = request.getfixturevalue("key_file")
    assert sent(GOOGLE_APPLICATION_CREDENTIALS=key) == "Bearer key-token-3"
    assert sent(STEPWELL_STORAGE_ANONYMOUS="true") is None


def test_a_service_account_signs_a_valid_assertion(
    gcs, google, key_file, certificate, open_store, tmp_path
):
    open_store(gcs.location, GOOGLE_APPLICATION_CREDENTIALS=key_file).read("k")
    assert google.forms[0]["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
    header, claims, signature = google.forms[0]["assertion"].split(".")
    (tmp_path / "signature").write_bytes(decode(signature))
    check = ["-sha256", "-prverify", certificate.key, "-signature", tmp_path / "signature"]
    subprocess.run(["openssl", "dgst", *check], input=f"{header}.{claims}".encode(), check=True)
    assert json.loads(decode(header)) == {"alg": "RS256", "typ": "JWT", "kid": "k1"}
    said = json.loads(decode(claims))
    assert (said["iss"], said["aud"]) == ("job@example.invalid", f"{google.server.url}/token")
    assert said["scope"].endswith("/devstorage.read_write")
    assert said["iat"] <= time.time() < said["exp"] <= said["iat"] + 3600


def test_an_emulator_gets_no_credentials(gcs, google, user_file, open_store):
    assert open_store(gcs.location, STORAGE_EMULATOR_HOST=gcs.proxy.host).create("k")
    assert "authorization" not in gcs.proxy.requests[0].headers
    assert google.server.connections == 0


def test_credentials_go_only_over_verified_tls(gcs, google, user_file, open_store):
    with fails(Code.INVALID, "certificate", "SSL_CERT_FILE"):
        open_store(gcs.location, SSL_CERT_FILE=None).read("k")
    with fails(Code.INVALID, "must use https"):
        open_store(gcs.location, STEPWELL_GCS_ENDPOINT=gcs.proxy.url).read("k")
    assert google.storage.requests == gcs.proxy.requests == []


def test_with_no_source_the_error_says_what_to_do(gcs, google, open_store):
    with fails(Code.DENIED, "NO_GCE_CHECK is set", "gcloud auth application-default login"):
        open_store(gcs.location).read("k")
    assert google.server.connections == 0
    silent = {"NO_GCE_CHECK": None, "GCE_METADATA_HOST": f"127.0.0.1:{free_port()}"}
    with fails(Code.DENIED, "there is no metadata server"):
        open_store(gcs.location, **silent).read("k")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"type": "external_account", "x": "hunter22"}', "type 'external_account'"),
        ('{"type": "service_account", "private_key": "hunter22"', "not valid JSON"),
        ('{"type": "authorized_user", "client_id": "hunter22"}', "no client_secret"),
        ('{"type": "service_account", "client_email": "a", "private_key": "hunter22"}', "RSA"),
    ],
)
def test_a_file_that_cannot_work_is_refused(gcs, google, open_store, tmp_path, content, words):
    (tmp_path / "bad.json").write_text(
        content.replace("{", f'{{"token_uri":"{google.server.url}",')
    )
    with fails(Code.INVALID, "bad.json", words, without=["hunter22"]):
        open_store(gcs.location, GOOGLE_APPLICATION_CREDENTIALS="bad.json").read("k")
    with fails(Code.INVALID, "path, not its content", without=["hunter22"]):
        open_store(gcs.location, GOOGLE_APPLICATION_CREDENTIALS=content).read("k")


def test_a_new_pod_waits_for_its_metadata_server(gcs, google, open_store, cleanup):
    port = free_port()
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "GCE_METADATA_HOST": f"127.0.0.1:{port}"}
    store = open_store(gcs.location, NO_GCE_CHECK=None, **pod)
    store.begin("read", "k")
    time.sleep(5)
    cleanup(Server(google, port=port))
    assert store.finish() is None
    assert google.sent() == "Bearer machine-token-1"


def test_a_revoked_login_is_named_but_not_shown(gcs, google, user_file, open_store):
    problem = {"error": "invalid_grant", "error_description": "Bad 1//private+refresh"}
    google.refusal = json_response(problem, 400)
    with fails(Code.DENIED, "invalid_grant", "login", without=["private+refresh"]):
        open_store(gcs.location).read("k")


def test_a_token_is_replaced_when_it_is_refused(gcs, google, user_file, open_store):
    def refuse(proxy, request):
        return gcs.server.error(401, message=f"Bad {request.headers['authorization']}")

    store = open_store(gcs.location)
    assert store.create("a") and store.create("b")
    assert google.issued == 1
    google.storage.inject(refuse)
    store.write("shard", size=SIZE)
    assert google.issued == 2
    google.storage.inject(refuse, times=None)
    with fails(Code.DENIED, "401", "expired", without=["user-token"]):
        store.read("a")


@pytest.mark.parametrize(
    "text", ["Provided scope(s) are not authorized", "Insufficient Permission"]
)
def test_a_narrow_access_scope_is_not_blamed_on_roles(gcs, google, user_file, open_store, text):
    google.storage.inject(faults.answer(gcs.server.error(403, message=text)))
    with fails(Code.DENIED, "storage-rw", without=["storage.objects.create"]):
        open_store(gcs.location).create("a")
