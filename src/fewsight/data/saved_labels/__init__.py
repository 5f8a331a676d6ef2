"""The labels that ``label`` saves: a plain table, its history, and how they override what DATA says.

The history is written first and only grows. The table is its latest state, and users may edit it: the
``revision`` in its rows tells which state they started from, and so which differences are their edits.
"""
