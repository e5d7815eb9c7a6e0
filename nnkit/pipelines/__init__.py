"""Pipelines: text, images or audio in, and answers out.

`pipeline.py` picks a task for a checkpoint. A task is a subclass of `base.Pipeline`; `text.py`,
`images.py` and `audio.py` read its inputs, and `batching.py` runs its model.
"""
