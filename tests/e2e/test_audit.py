"""A rank that computes wrongly is caught before its gradient is used."""

import sys

import pytest
from support.elastic import launch
from support.program import PROGRAM
from support.python import ENVIRONMENT, PACKAGES, SCRIPTS


def test_audits_change_no_bit(job):
    process = job.run(3, "audit=1", "steps=30")
    assert "audit" not in process.stderr.replace(job.location, "")
    job.assert_undisturbed(process)


def test_the_built_in_model(stepwell, config, location, undisturbed):
    process = stepwell.run("train", config, "train.audit=1", ranks=2)
    assert "auditing stops" not in process.stderr
    assert stepwell.weights_digest(location) == undisturbed()


def test_without_audits_a_wrong_rank_goes_unseen(job):
    assert "wrongly" not in job.run(3, "wrong_from@1=0").stderr


@pytest.mark.parametrize("rank", [0, 2])
def test_a_third_rank_decides(job, stepwell, location, rank):
    process = job.run(3, "audit=1", f"wrong_from@{rank}=12", "every=1", expect=1)
    assert f"error: rank {rank} (" in process.stderr
    assert "wrongly: two other ranks agree" in process.stderr
    assert "earlier ones are suspect" in process.stderr
    assert stepwell.steps(location)[-1] <= 14


def test_of_two_ranks_both_are_named_and_the_step_is_discarded(job):
    process = job.run(2, "audit=1", "wrong_from@1=12", "every=1", expect=1)
    assert "or rank 1 (" in process.stderr
    assert "no third to decide" in process.stderr
    job.assert_undisturbed(job.run(2))


def test_a_program_that_cannot_repeat_itself_trains_on_unaudited(job):
    process = job.run(2, "audit=1", "noise=1")
    assert process.stderr.count("cannot repeat its own result") == 1


def test_an_elastic_job_goes_on_without_the_rank(job, stepwell, location, tmp_path):
    # Its first lane is the audited one at step 1.
    arguments = ["elastic=1", "audit=1", "wrong_once@1=1", "die@1=9", f"once={tmp_path}/once"]
    process = job.run(1, *arguments, wrapper=launch(3))
    assert "its second try differs" in process.stderr
    assert "going on from step 1 with 2 ranks" in process.stderr
    assert "earlier ones are suspect" in stepwell.status(location)["explanation"]
    job.assert_undisturbed(process)


def test_what_cannot_be_audited_is_said(job):
    assert "takes two ranks" in job.run(1, "audit=1").stderr
    assert "without the exact sum" in job.run(1, "audit=1", "reduce=fast", expect=2).stderr


@pytest.mark.long
@pytest.mark.skipif(not PACKAGES.exists(), reason="this build has no Python package")
def test_pytorch_with_dropout_repeats_its_lanes(processes, tmp_path):
    command = [sys.executable, SCRIPTS / "elastic_job.py"]
    wrapper = [PROGRAM, "launch", "-n", 2, "--"]
    audited = processes.run(*wrapper, *command, "a", "never", 12, env=ENVIRONMENT | {"AUDIT": "1"})
    assert "auditing stops" not in audited.stderr
    alone = processes.run(*command, "b", "never", 12, env=ENVIRONMENT)
    assert audited.stdout == alone.stdout * 2
