"""What to do when memory keeps running out, in a fresh process too."""

from nightrun.course import Amendment
from nightrun.errors import RunFailed
from nightrun.events.actions import Entry
from nightrun.events.reports import Finding


def smaller_microbatch(step: int, size: int) -> Finding:
    """The remedy for running out of memory in the step after `step`. The batch stays the same."""
    if size == 1:
        raise RunFailed(
            f"Memory ran out at step {step + 1} with a microbatch of one sequence, in a fresh process too. "
            "Lower `data.seq_len`, choose a smaller model, or run fewer workers on this machine."
        )
    smaller = (size + 1) // 2
    action = f"cut the microbatch from {size} to {smaller} sequences, with the same batch"
    entry = Entry(step + 1, "out_of_memory", None, "memory ran out in a fresh process too", action, "resources")
    return Finding(entry, Amendment(step, {"microbatch_size": smaller}, "memory", step))
