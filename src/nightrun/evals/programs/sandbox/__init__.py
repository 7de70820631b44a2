"""Runs a generated program and its tests where they can harm nothing. It needs only the standard library.

`launch` starts a `warden` for each program. The warden starts bubblewrap with the files of `python_files` and the
filter of `system_calls`, and holds it to its limits from outside. Inside, `driver` runs the program and reports.
"""
