"""Fixes: `propose` works them out for findings, and `rewrite` applies them to files.

To add a fix:

1. Write a function that takes the files and the finding's fault, and returns a `Proposal`. `files.at(site)`
   gives the libcst node with its parents. Call `require` for each thing that must hold; if one fails, the
   finding has no fix. What the syntax cannot tell, the check passes as `Fault.is_clear_cut`.
2. List it in `FIXERS` in propose.py, and put its words under `[fixes]` in the rule's TOML file.
3. Add the edit and its near misses to tests/fixes/cases/, whose format tests/fixes/fixing.py gives. The tests
   run each program before and after the fix. Add a row to the table in docs/fixes.md.
"""
