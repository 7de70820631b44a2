"""Tasks of lm-evaluation-harness. The harness words the requests and marks the responses; nightrun answers them."""
