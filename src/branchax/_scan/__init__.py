"""Scans that choose their schedule.

`associative` and `recurrence` hold the two public functions, each of which binds a primitive. When
that is lowered (`lowering`), it becomes either native kernels (`kernels`, `lane`) or plain JAX on a
schedule (`plan`, `schedules`).

- The *operator* is the user's associative function, and a *step* is one call of it.
- A *row* is what the scanned arrays hold at one position along the scanned axis.
- A *prefix* is the combination of all elements up to a position.
- A *channel* is one of several independent scans, such as a member of a `vmap`.
- A *sweep* is a scan with a map before it and a map after it (`sweep`).
"""
