"""Tells the kinds of task on a command line apart, and reads each."""

from collections.abc import Sequence

from nightrun.config.evaluation import is_harness_task
from nightrun.data.eval_tasks import Form, read_tasks
from nightrun.evals.harness.task_set import HarnessTaskSet
from nightrun.evals.in_context import InContextTasks
from nightrun.evals.kinds import Options, TaskSet
from nightrun.evals.programs.tasks import ProgrammingTasks, without_programming


def read_task_sets(arguments: Sequence[str], options: Options) -> list[TaskSet]:
    sets: list[TaskSet] = []
    of_harness = [each for each in arguments if is_harness_task(each)]
    arguments = [each for each in arguments if not is_harness_task(each)]
    tasks = read_tasks(arguments, encoding=options.encoding) if arguments else []
    tasks = tasks if options.code.run else without_programming(tasks)
    if in_context := [task for task in tasks if task.form is not Form.PROGRAMMING]:
        sets.append(InContextTasks.of(in_context, options))
    if programming := [task for task in tasks if task.form is Form.PROGRAMMING]:
        sets.append(ProgrammingTasks.of(programming, options))
    if of_harness:
        sets.append(HarnessTaskSet(of_harness, options))
    return sets
