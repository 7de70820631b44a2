"""Tells the kinds of task on a command line apart, and reads each."""

from collections.abc import Sequence

from nightrun.evals.in_context import InContextTasks
from nightrun.evals.kinds import Options, TaskSet


def read_task_sets(arguments: Sequence[str], options: Options) -> list[TaskSet]:
    sets: list[TaskSet] = []
    if arguments:
        sets.append(InContextTasks.read(arguments, options))
    return sets
