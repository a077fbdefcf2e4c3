"""Each source of AWS credentials, against mocks on loopback."""

import datetime
import json
import sys

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cloud.driver import Code, fails
from cloud.web import Response, free_port, json_response
from support.processes import is_alive, wait_until

ROLE = "arn:aws:iam::123456789012:role/trainer"


def in_seconds(seconds):
    moment = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
    return moment.isoformat()


def error(status, code, message=""):
    return Response(
        status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    )


class Aws:
    """STS, the container agent and the instance metadata service, and an S3 that is always empty.

    A key's id is its source and a serial number, and its secret and token follow from that.
    """

    def __init__(self):
        self.lifetime = 3600
        self.issued = 0
        self.broken = None
        self.expired = set()
        self.sts_calls = []
        self.last = None

    def issue(self, source, token_field):
        self.issued += 1
        name = f"{source}-{self.issued}"
        key = {"AccessKeyId": name, "SecretAccessKey": f"secret-{name}"}
        return key | {token_field: f"token-{name}", "Expiration": in_seconds(self.lifetime)}

    def __call__(self, request):
        if request.path.startswith("/bucket/"):
            self.last = request
            return (
                error(400, "ExpiredToken") if self.key in self.expired else error(404, "NoSuchKey")
            )
        if self.broken:
            return self.broken
        if request.path == "/":
            return self.sts(request)
        if request.path == "/container":
            allowed = request.headers.get("authorization") == "agent-token"
            return json_response(self.issue("container", "Token")) if allowed else Response(401)
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            assert int(request.headers["x-aws-ec2-metadata-token-ttl-seconds"]) > 0
            return Response(body=b"imds-session")
        if request.headers.get("x-aws-ec2-metadata-token") != "imds-session":
            return Response(401)
        role = request.path.removeprefix("/latest/meta-data/iam/security-credentials/")
        if role == "trainer":
            return json_response(self.issue("instance", "Token"))
        return Response(404) if role else Response(body=b"trainer\n")

    def sts(self, request):
        self.sts_calls.append(request)
        action = request.form["Action"]
        key = self.issue("role" if action == "AssumeRole" else "web", "SessionToken")
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in key.items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return Response(body=f"<{action}Response>{result}</{action}Response>".encode())

    @property
    def key(self):
        """The id of the key that signed the last request to S3."""
        return self.last.headers.get("authorization", "").partition("=")[2].partition("/")[0]


def check_signature(request, service, key_id, token):
    """Has botocore sign the request as it arrived."""
    sent = request.headers["authorization"]
    names = sent.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    url = f"http://{request.headers['host']}{request.target}"
    again = AWSRequest(request.method, url, {n: request.headers[n] for n in names}, request.body)
    again.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(key_id, f"secret-{key_id}"), service, "us-east-1")
    signature = signer.signature(
        signer.string_to_sign(again, signer.canonical_request(again)), again
    )
    assert f"Credential={key_id}/" in sent and sent.endswith(signature)
    assert request.headers.get("x-amz-security-token") == token


@pytest.fixture
def aws(serve, environment):
    mock = Aws()
    mock.url = environment["AWS_ENDPOINT_URL"] = serve(mock).url
    environment["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = mock.url
    return mock


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        path = tmp_path / "home" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write_file


@pytest.fixture
def read(aws, open_store):
    """Makes one request with these variables, and returns the id of the key that signed it."""

    def read_once(**variables):
        assert open_store("s3://bucket/run", **variables).read("k") is None
        return aws.key

    return read_once


def keys_of(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = secret-{name}\n"


def process_printing(write, key):
    script = write("my helper.py", f"print({json.dumps(key)!r})")
    return f'credential_process = "{sys.executable}" "{script}"\n'


def container(aws):
    return {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{aws.url}/container",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN": "agent-token",
    }


def test_each_source_works_and_beats_the_ones_after_it(aws, environment, write, read):
    def expect(key_id, has_token=True):
        assert read() == key_id
        check_signature(aws.last, "s3", key_id, f"token-{key_id}" if has_token else None)

    environment["AWS_EC2_METADATA_DISABLED"] = "false"
    expect("instance-1")
    environment.update(container(aws))
    expect("container-2")
    key = aws.issue("process", "SessionToken") | {"Version": 1}
    write(".aws/config", "[default]\n" + process_printing(write, key))
    expect("process-3")
    write(".aws/credentials", "\ufeff; saved by Notepad\r\n[default]\r\n" + keys_of("file"))
    expect("file", has_token=False)
    environment.update(AWS_ROLE_ARN=ROLE, AWS_WEB_IDENTITY_TOKEN_FILE=write("jwt", "a.b+c\n"))
    expect("web-4")
    assert aws.sts_calls[0].form.items() >= {("WebIdentityToken", "a.b+c"), ("RoleArn", ROLE)}
    assert "authorization" not in aws.sts_calls[0].headers
    write(".aws/config", f"[default]\nrole_arn = {ROLE}\nsource_profile = default\n")
    expect("role-5")
    environment.update(AWS_ACCESS_KEY_ID="own", AWS_SECRET_ACCESS_KEY="secret-own\r")
    expect("own", has_token=False)
    assert read(STEPWELL_STORAGE_ANONYMOUS=1) == ""


def test_with_no_source_the_error_says_what_to_set(aws, read):
    with fails(Code.DENIED, "s3://bucket/run/k", "AWS_PROFILE", "STEPWELL_STORAGE_ANONYMOUS"):
        read()
    assert (aws.issued, aws.last) == (0, None)
    silent = f"127.0.0.1:{free_port()}"
    with fails(Code.DENIED, "found no AWS credentials", silent):
        read(AWS_EC2_METADATA_DISABLED=None, AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{silent}")


def test_a_role_is_assumed_with_its_source_profile(aws, write, read):
    write(".aws/credentials", "[base]\n" + keys_of("base"))
    write(
        ".aws/config",
        f"[profile first]\nrole_arn = {ROLE}\nsource_profile = base\nexternal_id = x y\n"
        f"[profile second]\nrole_arn = {ROLE}2\nsource_profile = first\n"
        f"[profile boxed]\nrole_arn = {ROLE}\ncredential_source = EcsContainer\n",
    )
    assert read(AWS_PROFILE="second") == "role-2"
    first, second = aws.sts_calls
    check_signature(first, "sts", "base", None)
    check_signature(second, "sts", "role-1", "token-role-1")
    assert (first.form["ExternalId"], second.form["RoleArn"]) == ("x y", f"{ROLE}2")
    assert read(AWS_PROFILE="boxed", **container(aws)) == "role-4"


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ("sso_session = work", ["SSO", "aws configure export-credentials --profile ml"]),
        (f"role_arn = {ROLE}\nsource_profile = ml", ["circle"]),
        (f"role_arn = {ROLE}\nsource_profile = gone", ["no AWS profile 'gone'"]),
        (f"role_arn = {ROLE}\nmfa_serial = phone", ["mfa_serial", "credential_process"]),
        (f"role_arn = {ROLE}", ["source_profile or credential_source"]),
        ("aws_secret_access_key = hunter22", ["no aws_access_key_id"]),
        ("hunter22", ["line 2 of", ".aws/config"]),
        ("credential_process = /no/such/helper hunter22", ["cannot start /no/such/helper"]),
    ],
)
def test_a_profile_that_cannot_work_is_refused_by_name(aws, write, read, profile, words):
    write(".aws/config", f"[profile ml]\n{profile}\n")
    with fails(Code.INVALID, *words, without=["hunter22"]):
        read(AWS_PROFILE="ml", **container(aws))
    assert aws.issued == 0


def test_a_credential_process_gets_no_shell_and_is_not_quoted(write, read, tmp_path):
    write(".aws/config", "[default]\ncredential_process = echo hunter22 > made; $(touch made)\n")
    with fails(Code.DENIED, "credential_process", "not valid JSON", without=["hunter22"]):
        read()
    assert not (tmp_path / "made").exists()
    write(".aws/config", "[default]\ncredential_process = sh -c 'echo hunter22 >&2; exit 7'\n")
    with fails(Code.DENIED, "status 7", without=["hunter22"]):
        read()


def test_a_credential_process_that_hangs_is_ended(write, read, tmp_path):
    write(".aws/config", "[default]\ncredential_process = sh -c 'sleep 600 & echo $! >pid; wait'\n")
    with fails(Code.TIMEOUT, "did not finish"):
        read(STEPWELL_STORAGE_TIMEOUT="2 s")
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_the_container_token_comes_from_its_file_and_skips_proxies(aws, write, open_store, serve):
    proxied = []
    proxy = serve(lambda request: proxied.append(request.target) or error(404, "NoSuchKey"))
    variables = container(aws) | {
        "AWS_CONTAINER_AUTHORIZATION_TOKEN": "stale",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": write("token", "agent-token\n"),
        "http_proxy": proxy.url,
    }
    assert open_store("s3://bucket/run", **variables).read("k") is None
    assert (aws.issued, proxied) == (1, [f"{aws.url}/bucket/run/k"])


def test_sts_refusals_do_not_show_the_token(aws, write, read):
    token = "eyJhbGciOiJSUzI1NiJ9.private-claims.signature"
    aws.broken = error(400, "InvalidIdentityToken", f"Cannot verify {token}")
    with fails(Code.DENIED, "InvalidIdentityToken", ROLE, without=["private-claims"]):
        read(AWS_ROLE_ARN=ROLE, AWS_WEB_IDENTITY_TOKEN_FILE=write("jwt", token))


def test_a_token_that_sts_could_not_verify_in_time_is_offered_again(aws, write, read, serve):
    refusals = [error(400, "InvalidIdentityToken", "Couldn't retrieve verification key")] * 3
    sts = serve(lambda request: refusals.pop() if refusals else aws(request))
    web = {"AWS_ROLE_ARN": ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE": write("jwt", "a.b.c")}
    assert read(AWS_ENDPOINT_URL_STS=sts.url, **web) == "web-1"


def test_a_key_is_kept_while_it_is_good_and_replaced_before_it_expires(aws, open_store):
    store = open_store("s3://bucket/run", **container(aws))
    for _ in range(5):
        store.read("k")
    assert aws.issued == 1

    aws.lifetime = 3
    store = open_store("s3://bucket/run", **container(aws))
    store.read("k")
    wait_until(lambda: store.read("k") or aws.key == "container-3")


def test_an_expired_key_is_replaced_when_the_server_says_so(aws, open_store, write):
    store = open_store("s3://bucket/run", **container(aws))
    aws.expired.add("container-1")
    assert store.read("k") is None
    assert aws.key == "container-2"

    write(".aws/credentials", "[default]\n" + keys_of("old"))
    store = open_store("s3://bucket/run")
    store.read("k")
    aws.expired.add("old")
    with fails(Code.DENIED, "ExpiredToken", "profile 'default'", "expired"):
        store.read("k")
    write(".aws/credentials", "[default]\n" + keys_of("new"))
    assert store.read("k") is None
    assert aws.key == "new"
