"""Buckets are verified against the system's authorities, wherever the distribution keeps them."""

import pytest
from cloud.web import make_certificate
from support.authorities import PLACES, ask_over_tls
from support.program import PROGRAM


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_the_systems_authorities_are_found(processes, serve, certificate, place):
    reached, errors = ask_over_tls(processes, PROGRAM, serve, certificate, place)
    assert reached, errors


def test_a_server_that_they_do_not_know_is_refused(processes, serve, certificate, tmp_path):
    other = make_certificate(tmp_path)
    reached, errors = ask_over_tls(processes, PROGRAM, serve, certificate, PLACES["SUSE"], other)
    assert not reached
    assert "AWS_CA_BUNDLE" in errors
    assert "ca-certificates" not in errors


def test_a_host_without_any_is_told_so(processes, serve, certificate):
    reached, errors = ask_over_tls(processes, PROGRAM, serve, certificate, "/etc/elsewhere.pem")
    assert not reached
    assert "install ca-certificates" in errors
