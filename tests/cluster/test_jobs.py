"""What a cluster accepts. Nothing here starts Ray."""

import sys

import click
import pytest
from click.testing import CliRunner

import devices
import scheduler
from scheduler.cli.options import cluster_option
from tests.simulation import fails


def test_each_task_has_a_cpu_and_whatever_else_it_asks_for():
    cluster = scheduler.RayCluster({"a": 2, "b": {"cpus": 2, "gpus": 1, "resources": {"ssd": 0.5}}})
    assert [str(name) for task in cluster.tasks for name in task.devices] == [
        "/job:a/replica:0/task:0/device:CPU:0",
        "/job:a/replica:0/task:1/device:CPU:0",
        "/job:b/replica:0/task:0/device:CPU:0",
        "/job:b/replica:0/task:0/device:CPU:1",
        "/job:b/replica:0/task:0/device:GPU:0",
    ]


@pytest.mark.parametrize(
    ("jobs", "options", "cause"),
    [
        ({}, {}, "needs jobs"),
        (2, {}, "needs jobs"),
        ({"a/b": 1}, {}, "can't name a job"),
        ({"localhost": 1}, {}, "can't name a job"),
        ({"a": 0}, {}, "tasks of the job 'a'"),
        ({"a": "2"}, {}, "not '2'"),
        ({"a": True}, {}, "not True"),
        ({"a": 10**12}, {}, "from 1 to 1,000"),
        ({"a": 600, "b": 600}, {}, "at most 1,000 tasks"),
        ({"a": {"cpus": 0.5}}, {}, "cpus of the job"),
        ({"a": {"num_gpus": 1}}, {}, "no setting 'num_gpus'"),
        ({"a": {"resources": ["ssd"]}}, {}, "must be a dict"),
        ({"a": {"resources": {"ssd": -1}}}, {}, "resource 'ssd'"),
        ({"a": 1}, {"timeout": float("nan")}, "timeout"),
        ({"a": 1}, {"start_timeout": None}, "start_timeout"),
    ],
)
def test_a_bad_cluster_is_refused(jobs, options, cause):
    with fails("INVALID_ARGUMENT", cause):
        scheduler.RayCluster(jobs, **options)


@pytest.mark.parametrize(
    ("device", "cluster", "cause"),
    [
        ("CPU:0", {"a": 1}, "must be a scheduler.RayCluster"),
        ("/job:a/cpu:0", scheduler.RayCluster({"a": 1}), "both the caller's and the cluster's"),
        (devices.Simulated("CPU:0"), scheduler.RayCluster({"a": 1}), "simulated"),
    ],
)
async def test_a_runtime_refuses_a_cluster_that_does_not_suit_it(device, cluster, cause):
    with fails("INVALID_ARGUMENT", cause):
        async with scheduler.open_runtime([device], cluster=cluster):
            pass


async def test_without_ray_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with fails("FAILED_PRECONDITION", r'pip install "\.\[ray\]"'):
        async with scheduler.open_runtime(cluster=scheduler.RayCluster({"a": 1})):
            pass


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ([], "None"),
        (["--cluster", "a=2, b = 1", "--cluster", "c=3"], "RayCluster({'a': 2, 'b': 1, 'c': 3})"),
        (["--cluster", "a"], "not JOB=TASKS"),
        (["--cluster", "a=1,a=2"], "given twice"),
        (["--cluster", "a=0"], "from 1 to 1,000"),
    ],
)
def test_the_commands_option(arguments, output):
    command = click.command()(cluster_option(lambda cluster: click.echo(repr(cluster))))
    assert output in CliRunner().invoke(command, arguments).output
