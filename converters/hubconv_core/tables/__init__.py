"""What hubconv can write, for whom, and with which options.

These modules import nothing heavy, since `--help` and the Space's menus are made from them. The fourth table,
of models, is in `models/families/`.
"""
