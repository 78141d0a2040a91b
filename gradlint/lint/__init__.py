"""A run of the linter: which files, and in which process.

1. `run` sorts the named files into projects, and asks the cache for each project's findings.
2. If the cache has none, `analysis` makes a task of each named file, and of each file that may import one.
   `workers` runs the tasks in a pool of processes.
3. A task runs the units of its file: the top level, and each function by itself. Every unit starts from a
   clean state, and the checks turn its history into claims, which are findings that a caller may overrule.
   `launched` runs a top level again with the flags of each launch.
4. `merging` makes findings of the claims, and keeps the gravest on each line.
5. `policy` applies the choice of rules, the comments and the baseline.
"""
