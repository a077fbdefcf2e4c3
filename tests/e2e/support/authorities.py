"""Runs a program on what looks like another distribution, as far as its certificates go."""

from cloud.web import Response

from support.job import require_mount_namespaces

PLACES = {
    "Debian": "/etc/ssl/certs/ca-certificates.crt",
    "Red Hat 8": "/etc/pki/tls/certs/ca-bundle.crt",
    "Red Hat 10": "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "SUSE": "/etc/ssl/ca-bundle.pem",
    "SUSE without the link": "/var/lib/ca-certificates/ca-bundle.pem",
}
SCRIPT = """
mount -t tmpfs none /etc && mount -t tmpfs none /var/lib
install -D "$1" "$2"
exec "$3" ls s3://bucket/run
"""


def ask_over_tls(processes, program, serve, certificate, place, trusted=None):
    """Returns whether a request reached a server with `certificate`, and the program's errors."""
    require_mount_namespaces()
    requests = []
    server = serve(lambda request: requests.append(request) or Response(403), certificate)
    variables = {"AWS_ENDPOINT_URL": server.url, "STEPWELL_STORAGE_ANONYMOUS": "true"}
    words = "sh", "-ec", SCRIPT, "sh", (trusted or certificate).file, place, program
    done = processes.run("unshare", "--mount", *words, env=variables, expect=None)
    return bool(requests), done.stderr
