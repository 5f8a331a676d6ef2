"""Tables as people save them.

``sheets`` turns a file of any format into rows, ``columns`` finds the header, ``meaning`` gives each column
its role, and ``matching`` ties the rows to image files.
"""
