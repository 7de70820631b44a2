"""Instruction, chat and preference data, from records to packed samples.

`files`, `forms`, `pairs` and `messages` parse records into a `Conversation`. `dialect`, `layout` and `parts` render it
with a chat template and check that nothing is lost. `encoding` marks the tokens to train on, and `packing` and
`pair_packing` fill samples.
"""
