"""Programming tasks: a model completes a function, and the task's tests run it in a sandbox."""
