"""What is particular to S3: signatures, regions, clocks, multipart uploads and TLS."""

import dataclasses
import datetime
import random
import shutil
import subprocess
import threading
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cloud import proxy as faults
from cloud.driver import MIB, Code, fails, pattern
from cloud.s3 import KEY_ID, REGION, SECRET, key_variables
from cloud.web import Response, make_certificate

LARGE = 17 * MIB


def is_part(request):
    return "partNumber" in request.query


def is_complete(request):
    return request.method == "POST" and "uploadId" in request.query


def starts(bucket):
    return sum(r.method == "POST" and "uploads" in r.query for r in bucket.proxy.requests)


@pytest.fixture
def store(s3, open_store):
    return open_store(s3.location)


def test_signatures_equal_botocores(open_store):
    driver = open_store("unused")
    choose = random.Random(4)
    alphabet = "abcXYZ019 +%?#&=/.-_~*'()!:@,;$[]\"<>üß模😀"

    def text(letters=alphabet, shortest=0):
        return "".join(choose.choices(letters, k=choose.randint(shortest, 12)))

    for _ in range(500):
        path = "/" + "/".join(text() for _ in range(choose.randint(0, 3)))
        query = {text("ab-_ é.A", 1): text() for _ in range(choose.randint(0, 4))}
        headers = {f"x-amz-{text('abc-', 1)}": text("ab  =*,", 1) for _ in range(2)}
        payload_hash = choose.choice(["UNSIGNED-PAYLOAD", choose.randbytes(32).hex()])
        headers |= {"host": "bucket.example:9000", "x-amz-content-sha256": payload_hash}
        key = Credentials(text("ABC012", 1), text(shortest=1), choose.choice(["", text("a/+=", 1)]))
        method, region = choose.choice(["GET", "PUT", "POST"]), choose.choice([REGION, "auto"])
        seconds = choose.randrange(2**32)

        request = AWSRequest(method, f"http://{headers['host']}{quote(path)}", headers, None, query)
        moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        request.context["timestamp"] = request.headers["x-amz-date"] = f"{moment:%Y%m%dT%H%M%SZ}"
        if key.token:
            request.headers["x-amz-security-token"] = key.token
        signer = S3SigV4Auth(key, "s3", region)
        to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        signer._inject_signature_to_request(request, signer.signature(to_sign, request))

        ours = driver.sign(
            **{"method": method, "path": path, "query": query, "headers": headers},
            **{"hash": payload_hash, "region": region, "unix_ms": seconds * 1000 + 999},
            **{"key_id": key.access_key, "secret": key.secret_key, "token": key.token},
        )
        assert ours == request.headers["authorization"], (path, query, headers)


def test_a_wrong_secret_is_named_but_not_shown(s3, minio, open_store):
    store = open_store(s3.location, AWS_SECRET_ACCESS_KEY="wrong-secret")
    with fails(Code.DENIED, "SignatureDoesNotMatch", "the environment", without=["wrong-secret"]):
        store.size("k")


def test_secrets_that_a_server_echoes_are_hidden(s3, open_store):
    token = "Tok/en+" + random.Random(1).randbytes(200).hex()
    signatures = []

    def echo(proxy, request):
        signatures.append(request.headers["authorization"].rpartition("=")[2])
        said = f"{signatures[0]} {token[20:90]} {quote(token, safe='')} \x1b[2J {SECRET}"
        return s3.server.error(403, "AccessDenied", f"Bad: {said}")

    s3.proxy.inject(echo)
    with fails(Code.DENIED, "Bad: [hidden]", without=[token[30:50], SECRET, "\x1b"]) as message:
        open_store(s3.location, AWS_SESSION_TOKEN=token).read("k")
    assert signatures[0][:16] not in message()


def test_read_only_credentials_read_but_do_not_write(s3, minio, open_store):
    s3.put("entry", b"there")
    key = s3.server.temporary_key(["s3:GetObject", "s3:ListBucket"])
    store = open_store(s3.location, **key_variables(key))
    assert (store.read("entry"), store.read("absent"), store.list()) == ("there", None, ["entry"])
    with fails(Code.DENIED, "AccessDenied", "s3:PutObject"):
        store.create("new")
    with fails(Code.DENIED, "s3:PutObject"):
        store.write("new", size=LARGE)
    with fails(Code.DENIED, f"{s3.location}/entry", "s3:DeleteObject"):
        store.remove(keys=["entry"])
    store.tidy("steps")
    assert "s3:ListBucketMultipartUploads" in store.log
    assert s3.objects() == ["entry"]


def test_a_wrong_region_is_followed_once_with_a_message(s3, minio, open_store):
    store = open_store(s3.location, AWS_REGION="ap-south-1")
    store.write("shard", size=LARGE)
    assert store.size("shard") == LARGE
    assert store.log.count(f"is in region {REGION}, not ap-south-1") == 1
    assert sum("ap-south-1" in r.headers["authorization"] for r in s3.proxy.requests) == 1


def test_a_redirect_to_a_region_is_followed_but_not_for_ever(s3, open_store):
    def moved(region):
        return s3.server.error(301, "PermanentRedirect", headers={"x-amz-bucket-region": region})

    store = open_store(s3.location, AWS_REGION=None)
    s3.proxy.inject(faults.answer(moved(REGION)))
    assert store.read("k") is None
    assert f"/{REGION}/" in s3.proxy.requests[-1].headers["authorization"]
    s3.proxy.inject(lambda proxy, request: moved(f"r-{len(proxy.requests)}"), times=None)
    with fails(Code.INVALID, "301", "AWS_REGION"):
        store.read("k")


@pytest.mark.parametrize("offset", ["+5h", "-5h"])
def test_a_host_clock_that_is_hours_off(s3, minio, open_store, offset):
    if not shutil.which("faketime"):
        pytest.skip("needs faketime")
    library = subprocess.check_output(
        ["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True
    )
    store = open_store(
        s3.location,
        LD_PRELOAD=library.strip(),
        FAKETIME=offset,
        DONT_FAKE_MONOTONIC=1,
        ASAN_OPTIONS="verify_asan_link_order=0",
    )
    assert store.create("entry", content="mine")
    assert store.read("entry") == "mine"
    assert [r.method for r in s3.proxy.requests] == ["PUT", "PUT", "GET"]


def test_google_is_refused_as_an_s3_endpoint(s3, store):
    s3.proxy.inject(faults.answer(Response(headers={"x-guploader-uploadid": "1", "etag": "1"})))
    with fails(Code.UNSUPPORTED, "gs://"):
        store.create("entry")


def test_the_loser_of_a_large_create_is_told(s3, open_store):
    s3.put("manifest", b"winner")
    direct = open_store(s3.location, AWS_ENDPOINT_URL=s3.server.url)
    assert not direct.create("manifest", content="x" * 4 * MIB)
    s3.proxy.inject(faults.reset_midway, s3.server.is_create, times=None)
    assert not open_store(s3.location).create("manifest", content="x" * MIB)
    assert s3.get("manifest") == b"winner"


@pytest.mark.parametrize(
    ("fault", "uploads"),
    [
        (lambda error: faults.lose_reply, 1),
        (lambda error: faults.replace_reply(error(404, "NoSuchUpload")), 1),
        (lambda error: faults.answer(error(200, "InternalError")), 1),
        (lambda error: faults.answer(Response(200, b"<?xml version='1.0'?>\n   ")), 1),
        (lambda error: faults.answer(error(409, "ConditionalRequestConflict")), 2),
        (lambda error: faults.answer(error(404, "NoSuchUpload")), 2),
    ],
    ids=["lost reply", "done twice", "200 with an error", "200 cut short", "409", "dropped"],
)
def test_a_complete_that_goes_wrong(s3, store, fault, uploads):
    s3.put("shard", bytes(LARGE))  # an earlier try of the same size must not pass for this one
    rule = s3.proxy.inject(fault(s3.server.error), is_complete)
    store.write("shard", size=LARGE)
    assert (rule.hits, starts(s3)) == (1, uploads)
    assert s3.get("shard") == pattern(LARGE)
    assert s3.uploads() == []


def test_a_complete_may_outlast_the_timeout_while_the_server_is_busy(s3, open_store):
    def slowly(proxy, request):
        return dataclasses.replace(proxy.forward(request), busy_for=60)

    s3.proxy.inject(slowly, is_complete, times=None)
    open_store(s3.location, STEPWELL_STORAGE_TIMEOUT="4 s").write("shard", size=LARGE)
    assert sum(map(is_complete, s3.proxy.requests)) == 1
    assert is_complete(s3.proxy.requests[-1])


def test_a_large_object_is_copied_in_parallel_parts(s3, store):
    s3.put("a b+c", pattern(2 * LARGE))
    together = threading.Barrier(3, timeout=20)

    def meet(proxy, request):
        together.wait()
        return proxy.forward(request)

    rule = s3.proxy.inject(meet, is_part, times=3)
    assert store.duplicate("copy", source="a b+c")
    assert (rule.hits, together.broken) == (3, False)
    assert s3.get("copy") == pattern(2 * LARGE)
    assert sum(request.length for request in s3.proxy.requests) < 1000


def test_an_object_that_is_replaced_midway_is_not_copied(s3, minio, store):
    def replace(proxy, request):
        s3.put("frozen", bytes(LARGE))
        return proxy.forward(request)

    s3.put("frozen", pattern(LARGE))
    s3.proxy.inject(replace, is_part)
    with fails(Code.STORAGE, "copy", "PreconditionFailed"):
        store.duplicate("copy", source="frozen")
    assert (s3.objects(), s3.uploads()) == (["frozen"], [])


@pytest.mark.parametrize("size", [2 * MIB, LARGE])
def test_a_server_that_ignores_crc32c_gets_signed_uploads(s3, minio, store, size):
    def is_unsigned(request):
        return request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"

    def accept_unchecked(proxy, request):
        """Takes what is unsigned without looking at it, and here loses it."""
        if is_unsigned(request):
            return Response(headers={"etag": '"0"'})
        response = proxy.forward(request)
        response.headers.pop("x-amz-checksum-crc32c", None)
        return response

    store.write("checked", size=size)
    assert any(map(is_unsigned, s3.proxy.requests)) and "CRC32C" not in store.log
    s3.proxy.inject(accept_unchecked, times=None)
    store.write("first", size=size)
    s3.proxy.requests.clear()
    store.write("second", size=size)
    assert not any(map(is_unsigned, s3.proxy.requests))
    assert s3.get("first") == s3.get("second") == pattern(size)
    assert store.log.count("does not confirm CRC32C") == 1


def test_a_failed_upload_is_aborted(s3, store):
    s3.proxy.inject(faults.answer(s3.server.error(507, "XMinioStorageFull")), is_part, skip=1)
    with fails(Code.NO_SPACE, f"{s3.location}/shard", "507"):
        store.write("shard", size=LARGE)
    assert s3.objects() == s3.uploads() == []


def test_tidy_aborts_dead_uploads_in_its_folder_only(s3, store):
    for key in ("steps/a b/model", "steps/a b/state/x+y", "steps/a bc/model"):
        s3.server.client.create_multipart_upload(Bucket=s3.name, Key=f"runs/a/{key}")
    store.tidy("steps/a b")
    assert s3.uploads() == ["steps/a bc/model"]
    store.tidy("steps")  # MinIO would list it in the other tests' buckets


def test_keys_that_a_batch_delete_missed_are_tried_again(s3, store):
    s3.put("a", b"x")
    missed = b"<DeleteResult><Error><Key>runs/a/a</Key><Code>SlowDown</Code></Error></DeleteResult>"
    s3.proxy.inject(faults.answer(Response(200, missed)))
    store.remove(keys=["a", "b"])
    assert s3.objects() == []


def test_without_crc32c_the_signature_protects_uploads(s3, minio, open_store):
    rule = s3.proxy.inject(faults.flip_bit, is_part)
    open_store(s3.location, AWS_REQUEST_CHECKSUM_CALCULATION="when_required").write("k", size=LARGE)
    assert rule.hits == 1
    assert s3.get("k") == pattern(LARGE)
    assert not any("checksum" in name for r in s3.proxy.requests for name in r.headers)


def test_settings_come_from_a_config_file_as_windows_saves_it(s3, open_store, tmp_path):
    lines = ["\ufeff# team", "[profile ml]  ; ours", f"Region = {REGION} # Ireland", "services=own"]
    lines += [f"aws_access_key_id={KEY_ID}", f'aws_secret_access_key = "{SECRET}"', ""]
    lines += ["[services own]", "s3 =", f"  endpoint_url = {s3.proxy.url}/", ""]
    (tmp_path / "config").write_text("\r\n".join(lines))
    # If the endpoint were missed, the request would stop at this proxy and not go to AWS.
    unset = dict.fromkeys(s3.server.variables("")) | {"https_proxy": s3.proxy.url}
    store = open_store(s3.location, AWS_CONFIG_FILE="config", AWS_PROFILE="ml", **unset)
    assert store.create("entry")
    assert len(s3.proxy.requests) == 1


def test_tls_is_verified(s3, open_store, serve, certificate, tmp_path):
    secure = serve(s3.server.forward, certificate)
    with fails(Code.INVALID, secure.host, "certificate", "AWS_CA_BUNDLE"):
        open_store(s3.location, AWS_ENDPOINT_URL_S3=secure.url).read("k")
    store = open_store(s3.location, AWS_ENDPOINT_URL_S3=secure.url, AWS_CA_BUNDLE=certificate.file)
    store.write("shard", size=LARGE)
    assert s3.get("shard") == pattern(LARGE)
    assert s3.proxy.requests == []

    other = make_certificate(tmp_path, "DNS:other.invalid")
    misnamed = serve(s3.server.forward, other)
    with fails(Code.INVALID, "subject name"):
        open_store(s3.location, AWS_ENDPOINT_URL=misnamed.url, AWS_CA_BUNDLE=other.file).read("k")


@pytest.mark.parametrize("status, code", [(400, "KMS.ThrottlingException"), (409, "Conflict")])
def test_throttling_by_kms_and_any_conflict_are_outlasted(s3, open_store, status, code):
    rule = s3.proxy.inject(faults.answer(s3.server.error(status, code)), times=2)
    open_store(s3.location).put("k", content="mine")
    assert (rule.hits, s3.get("k")) == (2, b"mine")


def test_a_missing_kms_permission_is_not_blamed_on_s3(s3, open_store):
    message = "User: ml is not authorized to perform: kms:GenerateDataKey on resource: key/1"
    s3.proxy.inject(faults.answer(s3.server.error(403, "AccessDenied", message)))
    with fails(Code.DENIED, "need kms:GenerateDataKey and kms:Decrypt", without=["s3:PutObject"]):
        open_store(s3.location).put("k", content="mine")


def test_an_endpoint_that_names_the_bucket_is_pointed_out(s3, minio, open_store):
    with fails(Code.INVALID, "the endpoint seems to name a bucket"):
        open_store(s3.location, AWS_ENDPOINT_URL=f"{s3.proxy.url}/{s3.name}").list()
