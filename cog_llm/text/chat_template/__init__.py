"""Applying a model's chat template, so that no part of a chat is dropped or refused.

At load, `capabilities.py` renders the made-up messages of `probes.py` to learn what the template
takes, and `turns.py` finds its turn markers. For each request, `renderer.py` applies those of the
`repairs.py` that the chat needs, with `marker_escaper.py` where the template would cut a message.
`encoder.py` runs the template and tokenises its text, so that content cannot forge a turn.
"""
