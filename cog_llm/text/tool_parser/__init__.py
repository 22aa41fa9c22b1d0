"""Reading tool calls out of an answer, in any format that can be written down as data.

`parser.py` scans the answer, and tries each format's reader where a call may begin. `reader.py`
reads the calls of one format, which `format.py` describes. `values.py` reads their arguments, and
`types.py` types those that are written as plain text. All of them are generators over the
`cursor.py` in one `state.py`, and yield when they need more text.
"""
