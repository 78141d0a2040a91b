"""Running a cell again, and leaving the session and the disk as they were. `run.py` is the way in.

A replay runs in the kernel's own process, since a forked one cannot use CUDA. So it allows only what it knows
how to undo, and rules/replay.toml holds what it knows of libraries.

    run, halt                         the order of things, and stopping; other threads are never held back
    snapshot, holders, process        walking all that a cell can reach, and making each holder as it was
    stand_ins, proxies, trackers      what the cell gets for an object that cannot be restored in place
    values, tensors, arrays, copies   the bytes, kept in host memory or on disk
    writes, released                  copying a large tensor before it is written, and freeing a dropped one
    gates, known                      stopping calls of compiled code, which Python's audit events do not show
    disk, outside                     files, processes, threads and the network, through audit events
"""
