"""No unaudited step of a bad node stays in the weights, and a failed allocation changes no bit. On real workers."""

import shutil

import pytest

NO_SAVES = {"every": 10**6}
THREE = {"workers": 3, "nodes": ["a", "b", "c"]}


def fault(kind, step, rank=0, **more):
    return {"kind": kind, "step": step, "rank": rank, **more}


def actions(run, kind):
    return [entry["action"] for entry in run.logbook if entry["kind"] == kind]


def test_an_audit_that_passes_without_a_corrupt_node_does_not_vouch_for_it(new_run, undisturbed):
    faults = [fault("corrupt", 10, 1), fault("kill", 25, 1)]
    run = new_run(cluster=THREE, guard={"audit_every": 25}, checkpoint=NO_SAVES, faults=faults).train()
    assert (run.weights, run.status.cordoned) == (undisturbed().weights, ["b"])
    assert actions(run, "corruption") == ["went back to step 0, the last that passed an audit"]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_a_lost_gpu_takes_its_unaudited_steps_with_it(new_run, undisturbed, sharding):
    faults = [fault("oom", 5, 1), fault("oom", 20, during="audit"), fault("corrupt", 52, 1), fault("gpu_lost", 56, 1)]
    train = {"sharding": sharding} | ({"copy_every": 1} if sharding == "full" else {})
    settings = {"train": train, "guard": {"audit_every": 25}, "checkpoint": NO_SAVES}
    run = new_run(cluster=THREE, faults=faults, **settings).train()
    assert (run.weights, run.kinds.count("allocation_failed")) == (undisturbed().weights, 2)
    (action,) = actions(run, "redo")
    assert action.startswith("went back to step 50")
    assert run.status.steps_redone <= 6


@pytest.mark.slow
def test_debts_outlive_the_run_and_are_redone_on_other_nodes_from_a_bucket(new_run, undisturbed, s3):
    """With no restart allowed, the kill ends the run, which saves the corrupt node's work before any audit."""
    faults = [fault("corrupt", 25, 1), fault("kill", 35, 1)]
    checkpoint = {"remote": f"{s3.url}/run", "keep": 1}
    run = new_run(cluster={**THREE, "max_restarts": 0}, checkpoint=checkpoint, faults=faults).train(expect=1)
    assert run.status.checkpoint_step == 34
    shutil.rmtree(run.dir.path)
    assert run.train("cluster.nodes=[x]", "cluster.workers=1", "faults=[]").weights == undisturbed().weights
    assert "to compute steps 21 to 34 again" in actions(run, "redo")[0]
    assert run.status.steps_redone == 14


def test_the_microbatch_shrinks_only_if_memory_runs_out_in_a_fresh_process_too(new_run, undisturbed):
    lasting = [fault("oom", step, lasts="1 hour") for step in (30, 33, 36)]
    run = new_run(cluster={"spares": 1}, faults=[fault("oom", 10), *lasting]).train(expect=1)
    digests = [[line["digest"] for line in each.metrics[:29]] for each in (run, undisturbed())]
    assert digests[0] == digests[1]
    tries = [action.partition(",")[0].partition(";")[0] for action in actions(run, "allocation_failed")]
    assert tries[:3] == ["tried again", "tried again", "replaced it with a fresh process"]
    assert [action[19:30] for action in actions(run, "out_of_memory")] == ["from 3 to 2", "from 2 to 1"]
    assert "microbatch of one sequence" in run.text
    assert (run.last_step, run.status.checkpoint_step, run.status.cordoned, run.status.steps_redone) == (35, 35, [], 0)
